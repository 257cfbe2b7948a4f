"""A store that experiments share, so that the same data is prepared, and kept on disk, once."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import UserError
from ..stored import StoredRecord

log = logging.getLogger(__name__)


class _Contents(StoredRecord):
    """Written last, so it marks an entry as finished."""

    files: dict[str, tuple[int, int]]
    """The size and modification time of each. An edit through any link to a file shows here."""


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def shelved(entry: Path, build: Callable[[Path], object], destination: Path | None = None) -> Path:
    """The folder that `build` fills, built only if needed, and hard-linked to `destination`.

    After a kill, `build` is handed the folder as it left it.
    """
    folder, contents = entry / "files", entry / "contents.json"
    with _locked(entry):
        if contents.exists() and _Contents.read(contents).files != _stamps(folder):
            shutil.rmtree(entry)
        if contents.exists():
            log.info("Reusing the data that an earlier run prepared.")
        else:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                build(folder)
            except UserError:  # its remedy changes the key, so nothing would go on from here
                shutil.rmtree(entry)
                raise
            _Contents(files=_stamps(folder)).write(contents)
        if destination:
            shutil.rmtree(destination, ignore_errors=True)
            shutil.copytree(folder, destination, copy_function=_link)
    return folder


def sweep_unused(store: Path, wanted: Container[Path] = ()) -> None:
    """Delete the entries that nothing links to, but for unfinished ones that are still `wanted`."""
    for entry in store.glob("*/"):
        with suppress(Timeout), _lock(entry).acquire(timeout=0):
            files = (path for path in entry.rglob("*") if path.is_file())
            goes_on = entry in wanted and not (entry / "contents.json").exists()
            if not goes_on and all(path.stat().st_nlink == 1 for path in files):
                shutil.rmtree(entry, ignore_errors=True)


def _lock(entry: Path) -> Any:
    return FileLock(entry.with_name(f"{entry.name}.lock"))


def _locked(entry: Path) -> Any:
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = _lock(entry)
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another run that is preparing the same data.")
        return lock.acquire()


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    files = {str(p.relative_to(folder)): p.stat() for p in folder.rglob("*") if p.is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in files.items()}


def _link(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, destination)
