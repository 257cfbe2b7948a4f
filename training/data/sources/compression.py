"""A file's content as a stream, whether it is stored plain or packed with gzip or zstd."""

import gzip
import io
from typing import Any

from .expansion import PACKED

_HEAD_BYTES = 64


class Rewound(io.RawIOBase):
    """A stream whose head was read already."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)


def unpacked(stored: Any, name: str) -> tuple[bytes, Any]:
    """The first bytes of a file's content, and all of it as a stream."""
    head = stored.read(_HEAD_BYTES)
    stored.seek(0)
    if head.startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=stored)
    elif head.startswith(b"\x28\xb5\x2f\xfd"):
        content = io.BufferedReader(_Zstandard(stored))
    else:
        return head, stored
    head = content.read(_HEAD_BYTES)
    return head, io.BufferedReader(_Unpacking(head, content, stored, name))


class _Unpacking(Rewound):
    """Stops as soon as it has given too much for the part of the file that it has read."""

    def __init__(self, head: bytes, rest: Any, stored: Any, name: str) -> None:
        super().__init__(head, rest)
        self._stored, self._name, self._given = stored, name, 0

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self._given += count
        PACKED.check(self._name, self._stored.tell(), self._given)
        return count


class _Zstandard(io.RawIOBase):
    """The library's own stream reader takes a file that was cut short for a whole one."""

    def __init__(self, stored: Any) -> None:
        import zstandard

        self._stored, self._ready = stored, io.BytesIO()
        self._library = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame = self._library.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._ready.readinto(buffer)):
            ended = self._frame.eof
            packed = (self._frame.unused_data if ended else b"") or self._stored.read(1 << 12)
            if not packed and ended:
                return 0
            if not packed:
                raise EOFError("it ends in the middle of its compressed data")
            if ended:
                self._frame = self._library.decompressobj()
            self._ready = io.BytesIO(self._frame.decompress(packed))
        return count
