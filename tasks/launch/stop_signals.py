"""Lets a launcher outlive a stop signal, so that it can pass it on and wait for the save."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..stopping import STOP_SIGNALS


@contextmanager
def caught_stop_signals(on_first: Callable[[], None] = lambda: None) -> Iterator[list[int]]:
    """Yield a list that collects the stop signals as they come."""
    caught: list[int] = []

    def handle(number: int, _frame: object) -> None:
        caught.append(number)
        if len(caught) == 1:
            on_first()

    before = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
