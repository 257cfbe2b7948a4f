"""Digests of files, remembered, so that a file is read again only when it may have changed."""

import hashlib
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ....training.disk.cache_file import read_cached, write_cached
from ....training.display.progress import Progress

_SETTLED_SECONDS = 2  # a file younger than the clock's grain could change and keep its times
_WORTH_SHOWING = 500 * 2**20
_BLOCK = 4 * 2**20
_Known = dict[str, tuple[str, str]]  # path -> (its size, times and inode; its digest)


class Hasher:
    def __init__(self, memory: Path, algorithm: str) -> None:
        self._memory, self._algorithm = memory, algorithm
        self._known = read_cached(memory, _Known) or {}

    def digests(self, paths: Iterable[Path]) -> dict[Path, str]:
        """Hard links to one file are read once."""
        stamps = {path: _stamp(path) for path in paths}
        by_stamp = dict(self._known.values())
        unread = {stamp: path for path, stamp in stamps.items() if stamp not in by_stamp}
        settled = [p for p in unread.values() if time.time() - p.stat().st_ctime > _SETTLED_SECONDS]
        size = sum(path.stat().st_size for path in unread.values())
        if size < _WORTH_SHOWING:
            by_stamp |= self._read(unread, lambda megabytes: None)
        else:
            with Progress("Checking local files", size / 1e6, "MB") as progress:
                by_stamp |= self._read(unread, progress.advance)
        if settled:
            self._known |= {str(path): (stamps[path], by_stamp[stamps[path]]) for path in settled}
            with suppress(OSError):  # a workspace that may only be read can still be looked at
                write_cached(self._memory, _Known, self._known)
        return {path: by_stamp[stamp] for path, stamp in stamps.items()}

    def _read(self, files: dict[str, Path], advance: Callable[[float], None]) -> dict[str, str]:
        return {stamp: _hash(path, self._algorithm, advance) for stamp, path in files.items()}


def _stamp(path: Path) -> str:
    """A program can set a file's mtime back, and never its ctime."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _hash(path: Path, algorithm: str, advance: Callable[[float], None]) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
            advance(len(block) / 1e6)
    return digest.hexdigest()
