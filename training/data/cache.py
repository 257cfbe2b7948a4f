"""A cache that experiments share, so that the same data is prepared, and kept on disk, once."""

import logging
import os
import shutil
from collections.abc import Callable, Container, Iterable
from pathlib import Path

from ..disk.digests import file_digest
from ..disk.stored import StoredRecord
from ..errors import UserError
from ..system.locks import file_lock, is_locked

log = logging.getLogger(__name__)


class _Contents(StoredRecord):
    """Written last, so it marks an entry as finished."""

    files: dict[str, tuple[int, int]]
    """The size and modification time of each. An edit through any link to a file shows here."""
    digests: dict[str, str] = {}
    """And a disk's fault shows here. Entries of the earlier edition have none."""


def cached(entry: Path, build: Callable[[Path], object], destination: Path | None = None) -> Path:
    """The folder that `build` fills, built only if needed, and hard-linked to `destination`.

    After a kill, `build` is handed the folder as it left it.
    """
    folder, contents = entry / "files", entry / "contents.json"
    with file_lock(_lock_of(entry), "Waiting for another run that is preparing the same data."):
        if contents.exists() and not _is_intact(folder, contents):
            log.warning("The data in %s is damaged, so it is prepared again.", entry)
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
            stamps = _stamps(folder)
            _Contents(files=stamps, digests=_digests(folder, stamps)).write(contents)
        if destination:
            shutil.rmtree(destination, ignore_errors=True)
            shutil.copytree(folder, destination, copy_function=_link)
    return folder


def sweep_unused(store: Path, wanted: Container[Path] = ()) -> None:
    """Delete the entries that nothing links to, but for unfinished ones that are still `wanted`."""
    for entry in store.glob("*/"):
        if is_locked(_lock_of(entry)):
            continue
        with file_lock(_lock_of(entry)):
            files = (path for path in entry.rglob("*") if path.is_file())
            goes_on = entry in wanted and not (entry / "contents.json").exists()
            if not goes_on and all(path.stat().st_nlink == 1 for path in files):
                shutil.rmtree(entry, ignore_errors=True)


def _is_intact(folder: Path, contents: Path) -> bool:
    try:
        known = _Contents.read(contents)
    except ValueError:
        return False
    return known.files == _stamps(folder) and known.digests in ({}, _digests(folder, known.files))


def _digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in names}


def _lock_of(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.lock")


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    files = {str(p.relative_to(folder)): p.stat() for p in folder.rglob("*") if p.is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in files.items()}


def _link(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, destination)
