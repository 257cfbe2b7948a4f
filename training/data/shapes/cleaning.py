"""From one file's records to rows: shaped, filtered, and checked against the limits."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from ...disk.csv_files import Dialect
from ...errors import UserError
from ...images.store import ImageStore
from ...settings.data import DataSettings, Source
from ..row import Row
from ..sources.formats import read_records
from ..sources.images import ImageReader
from ..sources.locations import DataFile
from ..sources.records import MAX_CHARACTERS, TOO_LARGE, BadRow, RawRecord, RowError
from .column_names import may_use, names_columns
from .fields import as_text, is_true, value_at
from .image_columns import with_image_column
from .label_columns import with_label_columns, without_references
from .recognition import LateColumns, own_shape, usual_shape
from .shape import Shape

_RECORDS_TO_RECOGNISE = 50
_MAX_SAVED_BYTES = 20_000  # of one value of a bad row, such as an image
_IMAGE_COST = 20_000
IDENTICAL_PAIR = "both sides of the pair are the same"


class Kept(NamedTuple):
    row: Row
    content: bytes
    """The row as a JSON object."""
    shape: Shape
    left_out: list[str]
    """The record's columns that are not learnt."""
    dialect: Dialect

    @property
    def cost(self) -> int:
        """The bytes of text that take as long to read, for those who read only a sample."""
        return len(self.content) + _IMAGE_COST * len(self.row.images)


class Filtered(NamedTuple):
    reason: str


def clean_rows(
    stored: Any, file: DataFile, source: Source, done: int = 0, images: ImageStore | None = None
) -> Iterator[Kept | Filtered | BadRow]:
    """The outcome of each record of a file, after the first `done`."""
    name, read_image = file.name, ImageReader(file, source, images)
    records = read_records(
        stored,
        name,
        source,
        is_header=lambda names: names_columns(names, source),
        may_use=lambda names: may_use(names, source),
    )
    head = list(islice(records, _RECORDS_TO_RECOGNISE))
    readable = [record for record in head if isinstance(record, RawRecord)]
    source = with_image_column([record.fields for record in readable], name, source)
    source = with_label_columns(head, records, name, without_references(readable, source))
    shape = usual_shape(readable, name, source) if readable else None
    late_columns = LateColumns(readable, source)
    for record in islice(chain(head, records), done, None):
        if isinstance(record, BadRow):
            yield record
            continue
        shape = shape or usual_shape([record], name, source)
        try:
            outcome = _clean(record, shape, source, read_image)
        except RowError as error:
            outcome = BadRow(record.where, str(error), record.fields)
        if isinstance(outcome, Kept):
            late_columns.check(record, shape, outcome.left_out)
        yield outcome


def refusal(bad: BadRow) -> UserError:
    return UserError(f"{bad.where}: {bad.reason}. Fix the row, or set data.on_bad_row: skip.")


def refuse_too_many(bad: int, records: int, settings: DataSettings, where: str) -> None:
    """`where` says where to see the bad rows."""
    most = settings.max_bad_rows * (records if settings.max_bad_rows < 1 else 1)
    if settings.on_bad_row == "stop" and bad > most:
        raise UserError(
            f"{bad:,} of {records:,} rows are bad, and data.max_bad_rows is "
            f"{settings.max_bad_rows:g}. See {where}. Fix them, or set data.on_bad_row: skip."
        )


def saved(bad: BadRow) -> bytes:
    """A line for skipped.jsonl. Bytes that were not text stay there as JSON escapes."""
    fields = {"where": bad.where, "reason": bad.reason, "row": bad.content}
    line = json.dumps(fields, ensure_ascii=False, default=_spelled)
    return line.encode("utf-8", "backslashreplace") + b"\n"


def _spelled(value: Any) -> str:
    is_bulky = isinstance(value, bytes) and len(value) > _MAX_SAVED_BYTES
    return f"{len(value):,} bytes" if is_bulky else str(value)


def _clean(
    record: RawRecord, usual: Shape, source: Source, read_image: ImageReader
) -> Kept | Filtered:
    fields = record.fields
    for path in (*(source.drop_if or ()), *usual.flags):
        if is_true(value_at(fields, path)):
            return Filtered(f"{path} is true")
    for path, wanted in source.keep_if.items():
        if not _has(value_at(fields, path), wanted if isinstance(wanted, list) else [wanted]):
            return Filtered(f"{path} has another value")
    shape = own_shape(record, usual)
    row = shape.row_with_images(fields, record.where, read_image)
    if source.learn_from == "answers":
        if row.label is False:
            return Filtered("labelled bad")
        row = replace(row, rejected=None, label=None)
    if row.rejected == row.messages:
        return Filtered(IDENTICAL_PAIR)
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
        content = json.dumps(row.content, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise RowError(
            "bytes that are not text (see data.encoding), or half of an escaped character"
        ) from None
    filled = (name for name, value in fields.items() if value is not None or name in usual.names)
    return Kept(row, content, usual, usual.left_out(shape.left_out(filled)), record.dialect)


def _has(value: Any, wanted: list[str | bool]) -> bool:
    if isinstance(value, list):
        return any(_has(item, wanted) for item in value)
    text = as_text(value, "a column of data.keep_if").strip()
    return any(
        is_true(value) == one if isinstance(one, bool) else text.casefold() == one.casefold()
        for one in wanted
    )
