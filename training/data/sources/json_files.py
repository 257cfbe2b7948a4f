"""Read JSON Lines, a JSON array, or concatenated indented values, told apart by content."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, Self

from ...errors import UserError
from .decoding import numbered
from .records import (
    MAX_CHARACTERS,
    MAX_COLUMNS,
    MAX_DEPTH,
    TOO_DEEP,
    TOO_LARGE,
    TOO_WIDE,
    BadRow,
    RawRecord,
    RowError,
)

_NO_DATA = re.compile(r"[\s\ufeff\x1a]*((//|```).*\s*)?")  # a blank, a comment or a code fence
_BETWEEN_VALUES = re.compile(r"([\s,\ufeff]+|(//|```).*)*")
_WRAPPERS = ("data", "rows", "records", "examples", "items", "train")
_METADATA_KEYS = ("version", "name", "description", "meta", "metadata", "count", "total")
_WRAPPED = re.compile(rf'"({"|".join(_WRAPPERS)})"\s*:\s*\[\s*(\{{|$)')


class Decimal(float):
    """A float that keeps its source text, so that an answer of 1.50 does not become 1.5."""

    typed: str

    def __new__(cls, typed: str) -> Self:
        number = super().__new__(cls, typed)
        number.typed = typed
        return number


_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)


def parse(text: str) -> Any:
    try:
        return _within_depth(_DECODER.decode(text), text)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        raise RowError(_syntax(error)) from None


def is_object(line: str) -> bool:
    try:
        return isinstance(parse(line), dict)
    except RowError:
        return False


def read_json(parts: Iterator[str], name: str) -> Iterator[RawRecord | BadRow]:
    head, filled = [], []
    for part in parts:
        head.append(part)
        filled += [] if _NO_DATA.fullmatch(part) else [part]
        if len(filled) == 3 or len(part) > MAX_CHARACTERS:
            break
    everything = chain(head, parts)
    return _by_line(everything, name) if _is_by_line(filled) else _streamed(everything, name)


def _is_by_line(first: list[str]) -> bool:
    if not first or first[0].strip() in ("[", "{"):
        return False
    if first[0].lstrip().startswith("["):  # one array, unless each line is a list of turns
        return len(first) > 1 and first[0].rstrip().endswith("]") and first[1].startswith("[")
    wrapped = _WRAPPED.search(first[0])
    if wrapped and (
        not wrapped[2] or (len(first[0]) > MAX_CHARACTERS and _opens_wrapper(first[0]))
    ):
        return False
    starts = [line.startswith("{") for line in first[1:]]
    return not starts or any(starts) or is_object(first[0]) or not first[0].startswith("{")


def _opens_wrapper(text: str) -> bool:
    key = re.match(r'\s*\{\s*"(\w+)"', text)
    return key is not None and key[1] in (*_WRAPPERS, *_METADATA_KEYS)


def _by_line(parts: Iterator[str], name: str) -> Iterator[RawRecord | BadRow]:
    for number, line in numbered(parts):
        where = f"{name} line {number}"
        if line is None:
            yield BadRow(where, TOO_LARGE)
        elif line.startswith("{") or not _NO_DATA.fullmatch(line):
            try:
                yield from _records(parse(line.lstrip("\ufeff").rstrip(",\r\n\t ")), where)
            except RowError as error:
                yield BadRow(where, str(error), line)


def _streamed(parts: Iterator[str], name: str) -> Iterator[RawRecord | BadRow]:
    """Parse one value at a time. A syntax error is fatal, as the next row cannot be found."""
    window, last_line = _Window(parts), 0
    try:
        for item, (line, value, text) in enumerate(_values(window), 1):
            where = f"{name} line {line}" + f", item {item}" * (line == last_line)
            last_line = line
            try:
                yield from _records(_within_depth(value, text), where)
            except RowError as error:
                yield BadRow(where, str(error), text)
    except RowError as error:
        raise UserError(f"{name} line {window.line}: {error}. Fix the file.") from None
    except _Truncated:
        raise UserError(
            f"{name} ends before its array does. Was it cut short? Save it again."
        ) from None


class _Truncated(Exception):
    pass


def _values(window: "_Window") -> Iterator[tuple[int, Any, str]]:
    """Each of a file's values, or the items of its array, with its line and its text."""
    while char := window.peek():
        if char == "[":
            yield from _items(window)
            continue
        try:
            yield window.line, *window.value()
        except RowError as error:
            if str(error) != TOO_LARGE or char != "{":
                raise
            yield from _wrapped_items(window)


def _items(window: "_Window") -> Iterator[tuple[int, Any, str]]:
    window.step()
    while (char := window.peek()) != "]":
        if not char:
            raise _Truncated
        yield window.line, *window.value()
    window.step()


def _wrapped_items(window: "_Window") -> Iterator[tuple[int, Any, str]]:
    """The rows of a `{"data": [...]}` that is too large to be held whole."""
    window.step()
    is_read = False
    while (char := window.peek()) != "}":
        if not char:
            raise _Truncated
        key = window.value()[0]
        if window.peek() != ":":
            raise RowError("not valid JSON (a colon is missing)")
        window.step()
        if window.peek() == "[" and key in _WRAPPERS and not is_read:
            is_read = True
            yield from _items(window)
        elif key in _METADATA_KEYS:
            window.value()
        else:
            raise RowError(f"beside {str(key)[:40]!r}, the object is one row of {TOO_LARGE}")
    window.step()


class _Window:
    """The part of a file that holds the next value."""

    def __init__(self, parts: Iterator[str]) -> None:
        self._parts, self._text = parts, ""
        self.at, self.line = 0, 1

    def advance(self, to: int) -> None:
        self.line += self._text.count("\n", self.at, to)
        self.at = to

    def step(self) -> None:
        self.advance(self.at + 1)

    def peek(self) -> str:
        """The first character of what comes next, or "" at the end of the file."""
        while True:
            if gap := _BETWEEN_VALUES.match(self._text, self.at):
                self.advance(gap.end())
            if self.at < len(self._text) or not self._extend():
                return self._text[self.at : self.at + 1]

    def value(self) -> tuple[Any, str]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self.at)
            except RecursionError:
                raise RowError(TOO_DEEP) from None
            except ValueError as error:
                at = getattr(error, "pos", self.at)
                is_incomplete = "Unterminated" in str(error) or at > len(self._text) - 10
                if is_incomplete and len(self._text) - self.at > MAX_CHARACTERS:
                    raise RowError(TOO_LARGE) from None
                if is_incomplete and self._extend():
                    continue
                self.advance(at)
                raise RowError(_syntax(error)) from None
            text = self._text[self.at : end]
            self.advance(end)
            return value, text

    def _extend(self) -> bool:
        added, wanted = [], max(1 << 16, len(self._text) - self.at)
        for part in self._parts:
            added.append(part)
            if (wanted := wanted - len(part)) <= 0:
                break
        self._text, self.at = self._text[self.at :] + "".join(added), 0
        return bool(added)


def _records(value: Any, where: str) -> Iterator[RawRecord]:
    if isinstance(value, str):
        yield RawRecord(where, {"text": value})
    elif isinstance(value, list):
        yield RawRecord(where, {"messages": value})
    elif not isinstance(value, dict):
        raise RowError(f"{json.dumps(value)} stands where a JSON object should")
    elif len(value) > MAX_COLUMNS:
        raise RowError(TOO_WIDE)
    elif wrapped := _wrapped_rows(value):
        yield from (RawRecord(f"{where}, item {n}", row) for n, row in enumerate(wrapped, 1))
    else:
        yield RawRecord(where, value)


def _wrapped_rows(value: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of `{"data": [...]}`, where the rest of the object is only metadata."""
    for key in _WRAPPERS:
        rows = value.get(key)
        if isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows):
            return rows if value.keys() <= {*_METADATA_KEYS, key} else None
    return None


def _within_depth(value: Any, text: str) -> Any:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return value
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return value
        level = [inner for it in nested for inner in (it.values() if isinstance(it, dict) else it)]
    raise RowError(TOO_DEEP)


def _syntax(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "not valid JSON (a number is too long)"
