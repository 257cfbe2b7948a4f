"""File locks. The system frees one when its holder dies, so none is ever stale."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

from ..display.progress import queueing

log = logging.getLogger(__name__)


@contextmanager
def holding(path: Path, waiting: str = "", shared: bool = False) -> Iterator[IO[str]]:
    """Hold the lock at `path`. If another has it, say `waiting` and wait.

    Many may hold it `shared`. A child process that is handed the yielded file holds it too.
    """
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with _opened(path) as file:
        if not _take(file, mode):
            if waiting:
                log.info("%s", waiting)
            with queueing(waiting) if waiting else nullcontext():
                fcntl.flock(file, mode)
        yield file


@contextmanager
def holding_if_free(path: Path) -> Iterator[bool]:
    """Never waits. Yields whether the lock was free, and is now ours."""
    with _opened(path) as file:
        yield _take(file, fcntl.LOCK_EX)


def is_held(path: Path) -> bool:
    """Whether anybody holds it alone, as opposed to `shared`."""
    try:
        with path.open() as file:
            return not _take(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _opened(path: Path) -> IO[str]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("a")


def _take(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
