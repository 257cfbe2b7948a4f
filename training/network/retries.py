"""Retries with backoff after a transient error: short for a request, long for a stage."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import TransientError, UserError

log = logging.getLogger(__name__)

WAITS = (0.5, 1, 2, 4, 8)  # seconds
_STAGE_WAITS = "5,15,45,135"

T = TypeVar("T")


def with_retries(call: Callable[[], T], waits: Sequence[float] | None = None) -> T:
    """Return `call()`, which is retried after each wait while it raises TransientError."""
    for seconds in WAITS if waits is None else waits:
        try:
            return call()
        except TransientError as error:
            log.warning("%s Trying again in %g s.", error, seconds)
            time.sleep(seconds)
    return call()


def stage_waits() -> list[float]:
    """The seconds before each retry of a stage, and of a run's last upload."""
    given = os.environ.get("FOURNEE_RETRY_SECONDS", _STAGE_WAITS)
    try:
        waits = [float(wait) for wait in given.split(",") if wait.strip()]
    except ValueError:
        waits = [-1.0]
    if len(waits) > 50 or not all(0 <= wait < 1e6 for wait in waits):
        raise UserError(
            f"FOURNEE_RETRY_SECONDS is {given!r}. List up to 50 waits, such as {_STAGE_WAITS}."
        )
    return waits
