"""A file's content as a stream, whether it is plain or compressed with gzip or zstd."""

import gzip
import io
from typing import Any

from .records import COMPRESSED

_HEAD_BYTES = 64


class RewoundStream(io.RawIOBase):
    """A stream whose head was read already."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)


def decompressed(stored: Any, name: str) -> tuple[bytes, Any]:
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
    return head, io.BufferedReader(_LimitedStream(head, content, stored, name))


class _LimitedStream(RewoundStream):
    """Raises as soon as its output exceeds the expansion limit for the input read so far."""

    def __init__(self, head: bytes, rest: Any, stored: Any, name: str) -> None:
        super().__init__(head, rest)
        self._stored, self._name, self._produced = stored, name, 0

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self._produced += count
        COMPRESSED.check(self._name, self._stored.tell(), self._produced)
        return count


class _Zstandard(io.RawIOBase):
    """zstandard's own stream reader does not detect a truncated file."""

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
            compressed = (self._frame.unused_data if ended else b"") or self._stored.read(1 << 12)
            if not compressed and ended:
                return 0
            if not compressed:
                raise EOFError("it ends in the middle of its compressed data")
            if ended:
                self._frame = self._library.decompressobj()
            self._ready = io.BytesIO(self._frame.decompress(compressed))
        return count
