"""Small checksummed cache files. A corrupt one is a cache miss."""

from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from .digests import text_digest
from .files import write_atomically

T = TypeVar("T")

_HEADER = b'{"format": 1, "sha256": "%s", "value":\n'
_END = b"\n}\n"


def write_cached(path: Path, kind: type[T], value: T) -> None:
    write_atomically(path, _with_checksum(TypeAdapter(kind).dump_json(value)))


def read_cached(path: Path, kind: type[T]) -> T | None:
    """None if the file is missing, damaged or of another format."""
    with suppress(OSError, ValueError):
        content = path.read_bytes()
        value = content.partition(b"\n")[2].removesuffix(_END)
        if content == _with_checksum(value):
            return TypeAdapter(kind).validate_json(value)
    return None


def _with_checksum(value: bytes) -> bytes:
    return _HEADER % text_digest(value).encode() + value + _END
