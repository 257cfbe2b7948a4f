"""The cache of `load_tokens`, so that the same data is prepared once."""

import logging
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from ..disk.digests import file_digest
from ..disk.stored import StoredRecord
from ..errors import UserError
from ..system.locks import file_lock

log = logging.getLogger(__name__)


class _CacheManifest(StoredRecord):
    """Written last, so it marks an entry as finished."""

    files: dict[str, tuple[int, int]]
    """The size and modification time of each. An edit through any link to a file shows here."""
    digests: dict[str, str] = {}
    """And a disk's fault shows here. Entries of the earlier edition have none."""


def cached(entry: Path, build: Callable[[Path], object]) -> Path:
    """The folder that `build` fills, built only if needed.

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
            except UserError:  # its remedy changes the key, so nothing would resume from here
                shutil.rmtree(entry)
                raise
            stamps = _stamps(folder)
            _CacheManifest(files=stamps, digests=_digests(folder, stamps)).write(contents)
    return folder


def _is_intact(folder: Path, contents: Path) -> bool:
    try:
        known = _CacheManifest.read(contents)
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
