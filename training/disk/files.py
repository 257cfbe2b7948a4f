"""File operations. Writes are atomic, so a kill or a full disk never leaves half a file."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Replace `path` in one step, so that a reader sees the old content or all of the new."""
    with replacing(path, mode) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not named by the process id, which containers on one disk can share.
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
    try:
        temporary.touch(mode, exist_ok=False)
        yield temporary
        flush_to_disk(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_privately(path: Path, content: str) -> None:
    """Write a file that only its owner can ever read."""
    write_atomically(path, content, 0o600)


def flush_to_disk(path: Path) -> None:
    """fsync a file's content, or a folder's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Hard-link a file, or copy it across file systems and on those without links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def expand_home(path: str) -> str:
    """Expand `~`. Unlike pathlib, this leaves `~name` as it is if there is no such user."""
    return str(Path(os.path.expanduser(path)))  # noqa: PTH111


def size_on_disk(folder: Path) -> int:
    """The bytes in all files under `folder`."""
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # another thread may have replaced it meanwhile
            total += path.stat().st_size if path.is_file() else 0
    return total


def set_aside(path: Path, folder: Path) -> Path:
    """Move a file or folder into `folder`, under a name that is free there. Returns where it is."""
    folder.mkdir(parents=True, exist_ok=True)
    names = chain([path.name], (f"{path.name}.{number}" for number in count(2)))
    place = next(folder / name for name in names if not os.path.lexists(folder / name))
    return Path(shutil.move(path, place))
