"""Trying a call again when a service fails for a while.

This is for one request. A stage that still fails is tried again by the flow, after longer waits.
"""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from .errors import TransientError

log = logging.getLogger(__name__)

WAITS = (0.5, 1, 2, 4, 8)  # seconds

T = TypeVar("T")


def with_retries(call: Callable[[], T]) -> T:
    """Return `call()`, which is repeated after each of `WAITS` while it raises TransientError."""
    for seconds in WAITS:
        try:
            return call()
        except TransientError as error:
            log.warning("%s Trying again in %g s.", error, seconds)
            time.sleep(seconds)
    return call()
