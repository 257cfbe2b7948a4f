"""From one file's records to rows: shaped, filtered, and checked against the limits."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from ..errors import UserError
from ..settings.data import Source
from .fields import as_text, is_true, split_path, value_at
from .reading.formats import read_records
from .reading.records import MAX_CHARACTERS, TOO_LARGE, BadRow, Record, RowError
from .rows import Row
from .shapes import Shape, UnclearShape, names_columns, no_such_column, recognise

_RECORDS_TO_RECOGNISE = 50


class Kept(NamedTuple):
    row: Row
    content: bytes
    """The row as a JSON object."""
    shape: Shape


class Filtered(NamedTuple):
    reason: str


def clean_rows(
    stored: Any, name: str, source: Source, done: int = 0
) -> Iterator[Kept | Filtered | BadRow]:
    """What becomes of each record of a file, after the first `done`."""
    records = read_records(stored, name, source, lambda names: names_columns(names, source))
    head = list(islice(records, _RECORDS_TO_RECOGNISE))
    shape = _usual_shape([record for record in head if isinstance(record, Record)], name, source)
    for record in islice(chain(head, records), done, None):
        if isinstance(record, BadRow):
            yield record
            continue
        shape = shape or _usual_shape([record], name, source)
        assert shape
        try:
            yield _clean(record, shape, source)
        except RowError as error:
            yield BadRow(record.where, str(error), record.fields)


def refusal(bad: BadRow) -> UserError:
    return UserError(f"{bad.where}: {bad.reason}. Fix the row, or set data.on_bad_row: skip.")


def saved(bad: BadRow) -> bytes:
    """A line for skipped.jsonl. Bytes that were not text stay there as JSON escapes."""
    fields = {"where": bad.where, "reason": bad.reason, "row": bad.content}
    line = json.dumps(fields, ensure_ascii=False, default=str)
    return line.encode("utf-8", "backslashreplace") + b"\n"


def _usual_shape(head: list[Record], name: str, source: Source) -> Shape | None:
    """The shape of most of the first records, so that one odd row is a bad row and no more."""
    if not head:
        return None
    names = list(dict.fromkeys(column for record in head for column in record.fields))
    for setting, paths in (("keep_if", source.keep_if), ("drop_if", source.drop_if)):
        for path in paths:
            if split_path(names, path)[0] is None:
                raise UserError(f"{name}: {no_such_column(names, path, f'data.{setting}')}.")
    doubts = []
    for columns, _ in Counter(tuple(record.fields) for record in head).most_common():
        try:
            return recognise(columns, source)
        except UnclearShape as doubt:
            doubts.append(doubt)
    raise UserError(f"{name}: {doubts[0]}.")


def _own_shape(record: Record, usual: Shape, source: Source) -> Shape:
    """Records may differ in their columns: one has a system prompt, the next other names."""
    if tuple(record.fields) == usual.names and usual.fits(record.fields):
        return usual
    filled = tuple(key for key, value in record.fields.items() if value is not None)
    try:
        shape = recognise(filled, source)
    except UnclearShape:
        return usual
    return shape if shape.kind == usual.kind else usual


def _clean(record: Record, usual: Shape, source: Source) -> Kept | Filtered:
    fields = record.fields
    for path in (*source.drop_if, *usual.flags):
        if is_true(value_at(fields, path)):
            return Filtered(f"{path} is true")
    for path, wanted in source.keep_if.items():
        if not _has(value_at(fields, path), wanted if isinstance(wanted, list) else [wanted]):
            return Filtered(f"{path} has another value")
    row = _own_shape(record, usual, source).row(fields, record.where)
    characters = row.characters
    if characters > MAX_CHARACTERS:
        raise RowError(TOO_LARGE)
    if not row.messages and not row.text.strip():
        if not usual.fits(fields):
            raise RowError("no text")
        return Filtered("blank text")
    if characters < source.min_characters:
        return Filtered("shorter than data.min_characters")
    if characters > (source.max_characters or characters):
        return Filtered("longer than data.max_characters")
    try:
        return Kept(row, json.dumps(row.content, ensure_ascii=False, default=str).encode(), usual)
    except UnicodeEncodeError:
        raise RowError(
            "bytes that are not text (see data.encoding), or half of an escaped character"
        ) from None


def _has(value: Any, wanted: list[str | bool]) -> bool:
    if isinstance(value, list):
        return any(_has(item, wanted) for item in value)
    text = as_text(value, "a column of data.keep_if").strip()
    return any(
        is_true(value) == one if isinstance(one, bool) else text.casefold() == one.casefold()
        for one in wanted
    )
