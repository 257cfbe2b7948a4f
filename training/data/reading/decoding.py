"""From stored bytes to lines of text, whatever the compression and the encoding."""

import codecs
import gzip
import io
import logging
import re
from collections.abc import Iterator
from typing import Any

from ...errors import UserError
from .records import MAX_CHARACTERS

log = logging.getLogger(__name__)

HEAD_BYTES = 1 << 18
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Other legacy encodings also decode as Windows-1252, but to runs of accents or symbols in words.
_NOT_WESTERN = re.compile(
    "[À-ÿ¡-ª¬-º¼-¿]{4}|[\ufffdƒˆ¤¨¯¸]|[A-Za-z][‚„†‡‰‹›¢£¥¦§©¬±³¶¹¼¾¿][a-z]|[a-z][ŽŠŸŒ]"
)


class _Rewound(io.RawIOBase):
    """A stream whose head was read already."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)


def unpacked(stored: Any) -> tuple[bytes, Any]:
    """The first bytes of a file's content, and all of it as a stream."""
    head = stored.read(HEAD_BYTES)
    stored.seek(0)
    if head.startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=stored)
    elif head.startswith(b"\x28\xb5\x2f\xfd"):
        content = io.BufferedReader(_Zstandard(stored))
    else:
        return head, stored
    head = content.read(HEAD_BYTES)
    return head, io.BufferedReader(_Rewound(head, content))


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


def lines(content: Any, head: bytes, name: str, encoding: str | None) -> Iterator[str]:
    """Each line with its end. One over the size limit comes in parts, all but the last endless.

    Stray bytes in a UTF-8 file stay as lone surrogates, so that only the row that uses them fails.
    """
    stated = _stated_encoding(head, encoding)
    if stated is None and head.count(0) > max(4, len(head) // 20):
        raise UserError(f"{name} is not a text file. Save it as JSONL, CSV, xlsx or plain text.")
    errors = "surrogateescape" if stated in (None, "utf-8-sig") else "strict"
    raw = io.BufferedReader(_Rewound(b"", content), HEAD_BYTES)
    text = io.TextIOWrapper(raw, stated or "utf-8", errors, newline="")
    parts = iter(lambda: text.readline(MAX_CHARACTERS + 1), "")
    try:
        yield from parts if stated or _is_utf8(head) else _utf8_or_western(parts, name)
    except UnicodeError as error:
        raise UserError(
            f"{name} is not valid {stated} throughout. Save it as UTF-8, or set data.encoding."
        ) from error


def _stated_encoding(head: bytes, setting: str | None) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if setting:
        try:
            b"a".decode(setting, "ignore")
        except LookupError:
            raise UserError(f"data.encoding: there is no text encoding {setting!r}.") from None
        return setting
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(2, len(head) // 20, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _is_utf8(head: bytes) -> bool:
    """Whether its bytes above ASCII mostly form UTF-8, which other encodings rarely do by luck."""
    text = head.decode("utf-8", "surrogateescape")
    return len(_DECODED.findall(text)) > len(_UNDECODED.findall(text))


def _utf8_or_western(parts: Iterator[str], name: str) -> Iterator[str]:
    """The first line that is not ASCII settles it."""
    western = False
    for number, line in enumerate(parts, 1):
        if line.isascii():
            yield line
        elif _UNDECODED.search(line):
            line = line.encode("utf-8", "surrogateescape").decode("cp1252", "replace")
            if _NOT_WESTERN.search(line):
                raise UserError(
                    f"{name} line {number}: the text is neither UTF-8 nor Windows-1252. Save it "
                    "as UTF-8, or set data.encoding (cp1250, cp1251, gbk, shift_jis, mac_roman...)."
                )
            if not western:
                log.warning("%s is read as Windows-1252. If it is not, set data.encoding.", name)
            western = True
            yield line
        else:
            yield line
            if not western:
                yield from parts


def numbered(parts: Iterator[str]) -> Iterator[tuple[int, str | None]]:
    """Each line with its number, or None in place of one that is over the size limit."""
    for number, line in enumerate(parts, 1):
        if len(line) <= MAX_CHARACTERS:
            yield number, line
            continue
        yield number, None
        while line and line[-1] not in "\r\n":
            line = next(parts, "")
