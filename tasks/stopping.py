"""Graceful stops. Ctrl-C, SIGTERM, Prefect's cancel and Slurm's warning all mean: save and exit."""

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
            raise Stopped(f"Stopped by {self.by.name}. Run the same command to resume.") from None


_deferred: list[StopRequest] = []


@contextmanager
def deferring_stop() -> Iterator[StopRequest]:
    """Record a stop signal without acting on it. A nested `stopping_at_once` raises it on entry."""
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
    ignore_until, report = 0.0, sys.unraisablehook

    def handler(received: signal.Signals) -> None:
        nonlocal ignore_until
        if time.monotonic() >= ignore_until:  # a stop often comes twice: from terminal and flow
            request.by, ignore_until = request.by or received, time.monotonic() + _GRACE_SECONDS
            request.raise_if_requested()

    def resend() -> None:
        while not ended.wait(0.5):
            if request.by and time.monotonic() >= ignore_until:
                os.kill(os.getpid(), request.by)

    def report_others(unraisable: Any) -> None:
        if not isinstance(unraisable.exc_value, Stopped):
            report(unraisable)

    resender = threading.Thread(target=resend, daemon=True)
    with _handling(handler):
        try:
            sys.unraisablehook = report_others
            resender.start()
            for earlier in _deferred:
                earlier.raise_if_requested()
            yield
        except Exception as error:
            if not isinstance(error, Stopped):
                request.raise_if_requested()
            raise
        finally:
            ignore_until, sys.unraisablehook = float("inf"), report
            ended.set()


def leave_workers_group() -> None:
    """A Prefect worker kills the flow's process group, at once on an eviction and 30 s after a
    cancel. Outside that group, a stage sees that it is orphaned, and has the time to save."""
    if "PREFECT__FLOW_RUN_ID" in os.environ:
        with suppress(PermissionError):  # it leads a group of its own already
            os.setsid()


def stop_when_orphaned(parent: int, stop_signal: signal.Signals = signal.SIGTERM) -> None:
    """Signal this process once `parent` has died, as nothing will collect its result then."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os.kill(os.getpid(), stop_signal)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


@contextmanager
def _handling(handler: Callable[[signal.Signals], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {
        number: signal.signal(number, lambda number, _: handler(signal.Signals(number)))
        for number in STOP_SIGNALS
    }
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
