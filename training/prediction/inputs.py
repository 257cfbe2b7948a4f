"""Reads the file to predict once, into a snapshot on disk, so that memory stays flat."""

import hashlib
import json
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from ..data.shapes.advice import listed
from ..data.sources.formats import read_records
from ..data.sources.images import ImageReader
from ..data.sources.locations import DataFile, list_files, remote_errors
from ..data.sources.records import MAX_COLUMNS, BadRow, RawRecord, RowError
from ..disk.csv_files import Dialect
from ..display.progress import Progress
from ..errors import UserError
from ..settings.data import Columns, Source
from .prompts import Prompt, PromptBuilder

_HEAD_ROWS = 50


class InputRow(NamedTuple):
    where: str
    fields: dict[str, Any]
    prompt: Prompt | None = None
    error: str | None = None
    """Why it has no prompt."""
    unparsed: Any = None
    """What stood in the file, if that is not a record."""


@dataclass
class InputTable:
    """Every row of a source, in order. Editing the source meanwhile changes nothing here."""

    spool: IO[bytes]
    count: int = 0
    columns: dict[str, None] = field(default_factory=dict)
    digest: str = ""
    """Of the prompts, in their places."""
    dialect: Dialect = "plain"

    def __iter__(self) -> Iterator[InputRow]:
        self.spool.seek(0)
        return (pickle.load(self.spool) for _ in range(self.count))


def read_inputs(source: Source, builder: PromptBuilder, spool: IO[bytes]) -> InputTable:
    """`spool` is an empty temporary file that only this process can reach."""
    inputs, digest = InputTable(spool), hashlib.sha256()
    with Progress("Reading", None) as progress:
        for file in list_files(source):
            with remote_errors(source), file.open() as (stored, _):
                for row in _rows(stored, file, source, builder, inputs):
                    pickle.dump(row, spool)
                    digest.update(json.dumps(row.prompt, default=str).encode())
                    inputs.columns |= dict.fromkeys(row.fields)
                    inputs.count += 1
                    if len(inputs.columns) > MAX_COLUMNS:
                        raise UserError(
                            f"{row.where}: the rows so far have more than {MAX_COLUMNS:,} "
                            "different columns, which is the limit. Keep those that are needed."
                        )
                    progress.advance()
    if not inputs.count:
        raise UserError(f"{source.location} has no rows. Was it exported in full?")
    inputs.digest = digest.hexdigest()[:32]
    return inputs


def first_columns(source: Source, builder: PromptBuilder) -> list[str]:
    """The column names of the source's first record."""
    file = list_files(source)[0]
    with remote_errors(source), file.open() as (stored, _):
        records = read_records(stored, file.name, source, builder.is_header, may_use=set)
        return next((list(one.fields) for one in records if isinstance(one, RawRecord)), [])


def _rows(
    stored: Any, file: DataFile, source: Source, builder: PromptBuilder, inputs: InputTable
) -> Iterator[InputRow]:
    positions = [path for path in builder.formats[0].required.values() if path.isdecimal()]
    if positions and source.columns == Columns() and ".txt" not in file.name.lower():
        # Training's table had no header, so this one needs none.
        source = source.model_copy(update={"columns": Columns(prompt=positions[0])})
    records = read_records(stored, file.name, source, builder.is_header, may_use=set)
    head = list(islice(records, _HEAD_ROWS))
    readable = [record.fields for record in head if isinstance(record, RawRecord)]
    builder.find_images(readable, file.name)
    if readable and not any(map(builder.fits, readable)):
        raise UserError(
            f"{file.name} has the columns {listed(readable[0])}, and the model's prompt is made "
            f"from {builder.expected}. Rename yours, or name it with --set "
            "data.columns.prompt=COLUMN. Without a header, the columns are 1, 2 and so on."
        )
    names, read_image = list(readable[0]) if readable else [], ImageReader(file, source)
    for record in chain(head, records):
        if isinstance(record, BadRow):
            cells = record.content if isinstance(record.content, list) else []
            fields = dict(zip(names, cells, strict=False))
            yield InputRow(record.where, fields, error=record.reason, unparsed=record.content)
            continue
        if inputs.dialect == "plain":
            inputs.dialect = record.dialect
        try:
            prompt = _encodable(builder.prompt(record.fields, read_image))
            yield InputRow(record.where, record.fields, prompt)
        except RowError as error:
            yield InputRow(record.where, record.fields, error=str(error))


def _encodable(prompt: Prompt) -> Prompt:
    try:
        json.dumps(prompt, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise RowError("bytes that are not text (see data.encoding)") from None
    return prompt
