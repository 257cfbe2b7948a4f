"""Detect a file's encoding, and decode it into lines."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from ...errors import UserError
from .compression import RewoundStream
from .records import MAX_BLANK_LINES, MAX_CHARACTERS

log = logging.getLogger(__name__)

_SAMPLE_BYTES = 16 << 20  # a file may be larger than memory, so only its start is sampled


class Decoded(NamedTuple):
    lines: Iterator[str]
    """Each with its line ending. One over the size limit comes in several parts."""
    is_plain: bool
    """UTF-8 with no byte order mark. Excel saves accents in other ways."""


def decode(content: Any, name: str, encoding: str | None = None) -> Decoded:
    """Bytes that do not decode stay as lone surrogates, so only the row that uses them fails."""
    from bs4 import UnicodeDammit

    head = content.read(_SAMPLE_BYTES)
    end = head.rfind(b" ") if len(head) == _SAMPLE_BYTES else len(head)
    sample = head[: end + end % 2] or b" "  # whole characters, in UTF-16 too
    used = encoding or UnicodeDammit(sample, user_encodings=["utf-8", "cp1252"]).original_encoding
    if used and not encoding and not used.startswith("utf"):
        _refuse_unless_western(sample, name)
        log.warning("%s is read as %s. If that is wrong, set data.encoding.", name, used)
    stream = io.BufferedReader(RewoundStream(head, content), 1 << 18)
    used = used or "utf-8"
    is_plain = used.lower() in ("utf-8", "utf8") and not head.startswith(codecs.BOM_UTF8)
    return Decoded(_lines(stream, name, used), is_plain)


def _lines(stream: BinaryIO, name: str, encoding: str) -> Iterator[str]:
    try:
        text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
        part = text.readline(MAX_CHARACTERS + 1).removeprefix("\ufeff")
        blank = 0
        while part:
            if (blank := blank + 1 if part.isspace() else 0) > MAX_BLANK_LINES:
                raise UserError(
                    f"{name} has more than {MAX_BLANK_LINES:,} blank lines in a row, which is the "
                    "limit. Remove them."
                )
            yield part
            part = text.readline(MAX_CHARACTERS + 1)
    except (LookupError, UnicodeError) as error:
        raise UserError(
            f"{name} cannot be read as {encoding} ({error}). Save it as UTF-8, or set "
            "data.encoding."
        ) from error


def _refuse_unless_western(sample: bytes, name: str) -> None:
    """Any bytes can be read as Windows-1252, but its accents stand one or two at a time."""
    runs = re.findall(rb"[\x80-\xff]+", sample)
    foreign = (run for run in runs if len(run) > 2 or re.fullmatch(rb"[\xc2-\xdf][\x80-\xbf]", run))
    if 2 * sum(map(len, foreign)) > sum(map(len, runs)):
        raise UserError(
            f"{name} is neither valid UTF-8 nor Windows-1252. Save it as UTF-8, or name its "
            "encoding, as in data.encoding: cp1251 (or shift_jis, gbk). If it is UTF-8 with stray "
            "bytes, data.encoding: utf-8 names their rows."
        )


def numbered(parts: Iterator[str]) -> Iterator[tuple[int, str | None]]:
    """Each line with its number, or None in place of one that is over the size limit."""
    for number, line in enumerate(parts, 1):
        if len(line) <= MAX_CHARACTERS:
            yield number, line
            continue
        yield number, None
        while line and line[-1] not in "\r\n":
            line = next(parts, "")
