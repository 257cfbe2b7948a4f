"""Ctrl-C, SIGTERM, Prefect's cancel and Slurm's warning all mean the same: save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..tasks.stages import STOP_SIGNALS
from ..training.errors import Stopped


@dataclass
class StopRequest:
    by: str | None = None

    @property
    def requested(self) -> bool:
        return self.by is not None

    def raise_if_requested(self) -> None:
        if self.requested:
            raise Stopped(f"Stopped by {self.by}. The same command goes on.")


@contextmanager
def deferring_stop() -> Iterator[StopRequest]:
    """Only take note of a signal, for work that must not be cut short."""
    request = StopRequest()
    with _handling(lambda name: setattr(request, "by", request.by or name)):
        yield request


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """Raise Stopped at a signal, for waits and for work that leaves nothing half done."""
    with _handling(lambda name: StopRequest(name).raise_if_requested()):
        yield


@contextmanager
def _handling(react: Callable[[str], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {
        number: signal.signal(number, lambda number, _: react(signal.Signals(number).name))
        for number in STOP_SIGNALS
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
