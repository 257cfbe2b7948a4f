"""Ctrl-C, SIGTERM, Prefect's cancel and Slurm's warning all mean the same: save and stop."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ..training.errors import Stopped

STOP_SIGNALS: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # under nohup, a lost terminal is no stop
    STOP_SIGNALS += (signal.SIGHUP,)

_GRACE_SECONDS = 3.0


@dataclass
class StopRequest:
    by: signal.Signals | None = None

    @property
    def requested(self) -> bool:
        return self.by is not None

    def raise_if_requested(self) -> None:
        if self.by is not None:
            raise Stopped(f"Stopped by {self.by.name}. The same command goes on.") from None


_deferred: list[StopRequest] = []


@contextmanager
def deferring_stop() -> Iterator[StopRequest]:
    """Only take note of a signal. A `stopping_at_once` further in acts on it as it begins."""
    request = StopRequest()
    _deferred.append(request)
    try:
        with _handling(lambda received: setattr(request, "by", request.by or received)):
            yield request
    finally:
        _deferred.pop()


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """Raise Stopped at a signal, for waits and for work that leaves nothing half done.

    It is raised wherever Python happens to be, and a library may swallow it there or wrap it in an
    error of its own. So the signal is repeated until the block ends, and any error becomes Stopped.
    """
    request, ended = StopRequest(), threading.Event()
    calm_until, report = 0.0, sys.unraisablehook

    def react(received: signal.Signals) -> None:
        nonlocal calm_until
        if time.monotonic() >= calm_until:  # a stop often comes twice: from terminal and flow
            request.by, calm_until = request.by or received, time.monotonic() + _GRACE_SECONDS
            request.raise_if_requested()

    def remind() -> None:
        while not ended.wait(0.5):
            if request.by and time.monotonic() >= calm_until:
                os.kill(os.getpid(), request.by)

    def report_others(unraisable: Any) -> None:
        if not isinstance(unraisable.exc_value, Stopped):
            report(unraisable)

    reminder = threading.Thread(target=remind, daemon=True)
    with _handling(react):
        try:
            sys.unraisablehook = report_others
            reminder.start()
            for earlier in _deferred:
                earlier.raise_if_requested()
            yield
        except Exception as error:
            if not isinstance(error, Stopped):
                request.raise_if_requested()
            raise
        finally:
            calm_until, sys.unraisablehook = float("inf"), report
            ended.set()


def leave_workers_group() -> None:
    """A Prefect worker kills the flow's process group, at once on an eviction and 30 s after a
    cancel. Outside that group, a stage sees that it is orphaned, and has the time to save."""
    if "PREFECT__FLOW_RUN_ID" in os.environ:
        with suppress(PermissionError):  # it leads a group of its own already
            os.setsid()


def stop_when_orphaned(parent: int) -> None:
    """If DVC or the flow is killed, nobody will collect this stage's result: save and go."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _handling(react: Callable[[signal.Signals], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {
        number: signal.signal(number, lambda number, _: react(signal.Signals(number)))
        for number in STOP_SIGNALS
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
