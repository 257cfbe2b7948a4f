"""A run's checkpoints on disk: which exist, and whether one is whole. Needs no torch."""

import json
import re
import shutil
import zlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ..disk.files import flush_to_disk, set_aside
from ..disk.stored import Record, StoredRecord
from ..errors import TransientError, UserError
from ..system.locks import file_lock

MANIFEST = "checkpoint.json"


class FileEntry(Record):
    bytes: int
    crc32: int

    @classmethod
    def of(cls, path: Path) -> "FileEntry":
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
        return cls(bytes=path.stat().st_size, crc32=checksum)


class Manifest(StoredRecord):
    step: int
    best_step: int | None = None  # the checkpoint that the run would export, as of this one
    files: dict[str, FileEntry]
    crc32: int = 0  # of the other fields; every later format keeps `_checksum` as it is

    @classmethod
    def of(cls, checkpoint: Path) -> "Manifest":
        return cls.read(checkpoint / MANIFEST)


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields | {"crc32": 0}, sort_keys=True).encode())


def run_lock(run_folder: Path) -> AbstractContextManager[object]:
    return file_lock(run_folder / ".lock", f"Waiting: another run is using {run_folder}.")


def checkpoint_path(run_folder: Path, step: int) -> Path:
    return run_folder / f"step-{step}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def list_checkpoints(run_folder: Path) -> list[Path]:
    """Oldest first, by step: modification times say nothing after a copy."""
    named = (path for path in run_folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    return sorted(named, key=step_of)


def find_damage(folder: Path) -> str | None:
    """What is wrong with this checkpoint, or None if every byte is as it was written.

    A disk that fails to answer says nothing about the bytes, so that is an error and not damage.
    """
    try:
        return _damage(folder)
    except OSError as error:
        raise TransientError(
            f"{folder} cannot be read ({error}), and is left as it is. Run the same command once "
            "the disk answers, or move that folder away to resume from an earlier checkpoint."
        ) from error


def _damage(folder: Path) -> str | None:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if not isinstance(fields, dict) or fields.get("crc32") != _checksum(fields):
            return f"{MANIFEST} does not match its checksum"
        manifest = Manifest.of(folder)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return f"{MANIFEST} is missing"
    except ValueError:
        return f"{MANIFEST} cannot be read"
    for name, entry in manifest.files.items():
        path = folder / name
        if not path.is_file():
            return f"{name} is missing"
        if (size := path.stat().st_size) != entry.bytes:
            return f"{name} has {size:,} bytes in place of {entry.bytes:,}"
        if FileEntry.of(path) != entry:
            return f"{name} does not match its checksum"
    return None


def temporary_path(run_folder: Path, step: int) -> Path:
    return run_folder / f".draft-{step}"


def seal(temporary: Path, manifest: Manifest) -> None:
    manifest.model_copy(update={"crc32": _checksum(manifest.model_dump())}).write(
        temporary / MANIFEST
    )
    flush_to_disk(temporary)


def commit(run_folder: Path, manifest: Manifest) -> Path:
    """Write the manifest of a finished temporary folder, and then rename it into place."""
    temporary = temporary_path(run_folder, manifest.step)
    folder = checkpoint_path(run_folder, manifest.step)
    seal(temporary, manifest)
    if folder.exists():
        discard(folder)
    temporary.rename(folder)
    flush_to_disk(run_folder)
    return folder


def copy_in(checkpoint: Path, run_folder: Path) -> None:
    manifest = Manifest.of(checkpoint)
    shutil.copytree(
        checkpoint, temporary_path(run_folder, manifest.step), copy_function=shutil.copyfile
    )
    commit(run_folder, manifest)


def prune(run_folder: Path, keep: int) -> None:
    """Keep the newest, and the best that any of those would export if the run resumed from it."""
    checkpoints = list_checkpoints(run_folder)
    try:
        needed = {Manifest.of(folder).best_step for folder in checkpoints[-keep:]}
    except (OSError, ValueError, UserError):
        return  # any of the older ones may be the best; a later save prunes them
    for folder in checkpoints[:-keep]:
        if step_of(folder) not in needed:
            discard(folder)


def discard(folder: Path) -> None:
    """The name goes first, so that a kill cannot leave half a checkpoint under it."""
    doomed = folder.with_name(f".draft-old-{step_of(folder)}")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def put_aside(folder: Path) -> Path:
    """Move a checkpoint out of its run without deleting it. Returns its new path."""
    return set_aside(folder, folder.parent / "set-aside")


def clear_temporaries(run_folder: Path) -> None:
    for temporary in run_folder.glob(".draft-*"):
        shutil.rmtree(temporary, ignore_errors=True)
