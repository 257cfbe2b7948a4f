"""File locks. The kernel releases one when its holder dies, so none is ever stale."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

from ..display.progress import waiting_status

log = logging.getLogger(__name__)


@contextmanager
def file_lock(path: Path, waiting: str = "", shared: bool = False) -> Iterator[IO[str]]:
    """Acquire the lock at `path`. If it is taken, log `waiting` and block.

    With `shared`, it is a read lock. A child process that inherits the yielded file holds it too.
    """
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with _open(path) as file:
        if not _try_flock(file, mode):
            if waiting:
                log.info("%s", waiting)
            with waiting_status(waiting) if waiting else nullcontext():
                fcntl.flock(file, mode)
        yield file


@contextmanager
def try_file_lock(path: Path) -> Iterator[bool]:
    """Acquire the lock without blocking, and yield whether that succeeded."""
    with _open(path) as file:
        yield _try_flock(file, fcntl.LOCK_EX)


def is_locked(path: Path) -> bool:
    """Whether any process holds the lock exclusively."""
    try:
        with path.open() as file:
            return not _try_flock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _open(path: Path) -> IO[str]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("a")


def _try_flock(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
