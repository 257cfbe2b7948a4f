"""Local files by their content. A file is read again only when it may have changed."""

import glob
import hashlib
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...training.digests import digest_of
from ...training.errors import UserError, did_you_mean
from ...training.progress import Progress
from ...training.stored import StoredRecord

log = logging.getLogger(__name__)

_SETTLED_SECONDS = 2  # a file younger than the clock's grain could change and keep its times
_WORTH_SHOWING = 500 * 2**20
_BLOCK = 4 * 2**20


class _Known(StoredRecord):
    files: dict[str, tuple[str, str]] = {}  # path -> (its size, times and inode; its digest)


class Contents:
    """Digests of the files, folders and globs that settings name, relative to a workspace."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._memory = root / ".fournee" / "digests.json"
        self._known: dict[str, tuple[str, str]] = {}
        with suppress(OSError, ValueError):
            self._known = _Known.read(self._memory).files

    def digest(self, named: str, counts: Callable[[Path], bool] = lambda path: True) -> str:
        """Moving the files to another folder keeps the digest; renaming one does not."""
        files = {label: path for label, path in self._find(named).items() if counts(path)}
        try:
            fresh = self._read_changed(list(files.values()))
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
        return digest_of(
            {label: fresh.get(path) or self._known[str(path)][1] for label, path in files.items()}
        )

    def _find(self, named: str) -> dict[str, Path]:
        path = self._root / at_home(named)
        if path.is_dir() and self._root.resolve().is_relative_to(path.resolve()):
            raise UserError(
                f"{named} holds the workspace, whose files change with every run. Name the files "
                "with a glob, such as *.jsonl, or give them a folder of their own."
            )
        if path.is_file():
            return {path.name: path}
        pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else at_home(named)
        matches = glob.glob(pattern, root_dir=self._root, recursive=True)  # noqa: PTH207
        if not matches:
            raise UserError(_missing(named, path))
        files = sorted(self._root / match for match in matches if (self._root / match).is_file())
        if not files:
            raise UserError(f"{named} holds no files.")
        if path.is_dir():
            return {str(file.relative_to(path)): file for file in files}
        return {f"{number} {file.name}": file for number, file in enumerate(files)}

    def _read_changed(self, paths: list[Path]) -> dict[Path, str]:
        stamps = {path: _stamp(path) for path in paths}
        changed = [p for p in paths if self._known.get(str(p), ("",))[0] != stamps[p]]
        size = sum(path.stat().st_size for path in changed)
        settled = [p for p in changed if time.time() - p.stat().st_ctime > _SETTLED_SECONDS]
        if size < _WORTH_SHOWING:
            fresh = {path: _hash(path, lambda megabytes: None) for path in changed}
        else:
            with Progress("Checking local files", size / 1e6, "MB") as progress:
                fresh = {path: _hash(path, progress.advance) for path in changed}
        if settled:
            self._known |= {str(path): (stamps[path], fresh[path]) for path in settled}
            _Known(files=self._known).write(self._memory)
        return fresh


def at_home(named: str) -> str:
    """`named` with `~` spelt out. Unlike pathlib, this leaves the `~draft` of no user as it is."""
    return str(Path(os.path.expanduser(named)))  # noqa: PTH111


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _hash(path: Path, advance: Callable[[float], None]) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
            advance(len(block) / 1e6)
    return digest.hexdigest()


def _missing(named: str, path: Path) -> str:
    if "://" in named:
        return f"{named} is a URL. Download the file and name it, or give a Hub id as owner/name."
    if glob.has_magic(named):
        return f"No file matches {named}. Paths start at the folder of params.yaml."
    neighbours = path.parent.iterdir() if path.parent.is_dir() else []
    close = did_you_mean(named, [str(Path(named).parent / other.name) for other in neighbours])
    return f"{named} does not exist.{close or ' Paths start at the folder of params.yaml.'}"
