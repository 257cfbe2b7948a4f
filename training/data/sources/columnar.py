"""Parquet and Arrow files, a few rows at a time. Bulky columns are read only if they are used."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .records import COLUMNAR, ClassNumber, MayUse, RawRecord

_BATCH_ROWS = 256
_ROW_BYTES = 64  # what even an empty row counts for
_BULKY_BYTES = 20_000  # of one column in one row, on average


def read_parquet(content: Any, name: str, may_use: MayUse) -> Iterator[RawRecord]:
    stored = content.seek(0, io.SEEK_END)
    file = pq.ParquetFile(content, pre_buffer=False, buffer_size=1 << 22)
    schema, bulky = file.schema_arrow, set[str]()
    if file.num_row_groups:
        group = file.metadata.row_group(0)
        for part in map(group.column, range(group.num_columns)):
            if part.total_uncompressed_size > _BULKY_BYTES * group.num_rows:
                bulky |= {part.path_in_schema, part.path_in_schema.partition(".")[0]}
    wanted = _wanted(schema, may_use, bulky)
    rows = _safe_batch_rows(file.metadata, name, stored)
    batches = file.iter_batches(rows, columns=wanted, use_threads=False)
    return _records(batches, name, schema, stored)


def _safe_batch_rows(metadata: Any, name: str, stored: int) -> int:
    """A batch size within the expansion limit, even if each value were its dictionary."""
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    parts = [(group, group.column(at)) for group in groups for at in range(group.num_columns)]
    declared = sum(part.total_uncompressed_size + part.num_values for _, part in parts)
    COLUMNAR.check(name, stored, declared + _ROW_BYTES * metadata.num_rows)
    worst_rows = (
        part.total_uncompressed_size * part.num_values // max(1, group.num_rows)
        for group, part in parts
        if part.physical_type == "BYTE_ARRAY"
    )
    return min(_BATCH_ROWS, 1 + COLUMNAR.max_bytes(stored) // (1 + max(worst_rows, default=0)))


def read_arrow(content: Any, name: str, may_use: MayUse, is_stream: bool) -> Iterator[RawRecord]:
    open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
    schema = open_reader(content).schema
    wanted = _wanted(schema, may_use, set())
    fields = [at for at, column in enumerate(schema.names) if wanted and column in wanted]
    stored = content.seek(0, io.SEEK_END)
    content.seek(0)
    reader = open_reader(content, options=pa.ipc.IpcReadOptions(included_fields=fields))
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    return _records(batches, name, schema, stored)


def _wanted(schema: Any, may_use: MayUse, bulky: set[str]) -> list[str] | None:
    """The columns to read, or None for all."""
    bulky |= {field.name for field in schema if _holds_bytes(field.type)}
    unused = bulky.intersection(schema.names) - may_use(schema.names)
    return [column for column in schema.names if column not in unused] if unused else None


def _holds_bytes(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    inner = (kind.field(at).type for at in range(kind.num_fields))
    return "binary" in str(kind).partition("<")[0] or any(map(_holds_bytes, inner))


def _records(batches: Iterable[Any], name: str, schema: Any, stored: int) -> Iterator[RawRecord]:
    """A column that was not read is still there, as null, so that positions stay true."""
    number, expanded, blank = 0, 0, dict.fromkeys(schema.names)
    classes = _class_numbers(schema)
    for batch in batches:
        batch.validate(full=True)  # pyarrow trusts a file's offsets, and aborts on damaged ones
        expanded += sum(map(_expanded_bytes, batch.columns)) + _ROW_BYTES * len(batch)
        COLUMNAR.check(name, stored, expanded)
        for start in range(0, len(batch), _BATCH_ROWS):
            part = batch.slice(start, _BATCH_ROWS)
            read = part.schema.names
            for values in zip(*map(_values, part.columns), strict=True):
                number += 1
                fields: dict[str, Any] = blank | dict(zip(read, values, strict=True))
                for column, numbers in classes.items():
                    fields[column] = numbers.get(fields[column], fields[column])
                yield RawRecord(f"{name} row {number}", fields)


def _class_numbers(schema: Any) -> dict[str, dict[int, ClassNumber]]:
    """By column. `datasets` keeps the names of the classes in the schema's metadata."""
    found: dict[str, dict[int, ClassNumber]] = {}
    with suppress(LookupError, TypeError, ValueError, AttributeError):  # another program's file
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for column in (field.name for field in schema if pa.types.is_integer(field.type)):
            for number, name in enumerate(features.get(column, {}).get("names") or ()):
                found.setdefault(column, {})[number] = value = ClassNumber(number)
                value.name = str(name)
    return found


def _expanded_bytes(column: Any) -> int:
    if not pa.types.is_dictionary(column.type):
        return column.nbytes
    if not re.search("string|binary", str(column.type.value_type)):
        return column.indices.nbytes
    lengths = pc.call_function("binary_length", [column.dictionary])
    return lengths.take(column.indices).sum().as_py() or 0


def _values(column: Any) -> list[Any]:
    try:
        values = column.to_pylist(maps_as_pydicts="lossy" if "map<" in str(column.type) else None)
    except (ValueError, OverflowError):  # a date in the year 50,000 fails only a row that uses it
        return list(column)
    return _without_nulls(values) if column.type.num_fields else values


def _without_nulls(value: Any) -> Any:
    """A column has one type, so each object in it was given the keys of all others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
