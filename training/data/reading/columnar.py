"""Parquet and Arrow files, a few rows at a time. Bulky columns are read only if they are used."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .records import MayUse, Record

_BATCH_ROWS = 256
_BULKY_BYTES = 20_000  # of one column in one row, on average


def read_parquet(content: Any, name: str, may_use: MayUse) -> Iterator[Record]:
    file = pq.ParquetFile(content, pre_buffer=False, buffer_size=1 << 22)
    schema, bulky = file.schema_arrow, set[str]()
    if file.num_row_groups:
        group = file.metadata.row_group(0)
        for part in map(group.column, range(group.num_columns)):
            if part.total_uncompressed_size > _BULKY_BYTES * group.num_rows:
                bulky |= {part.path_in_schema, part.path_in_schema.partition(".")[0]}
    wanted = _wanted(schema, may_use, bulky)
    batches = file.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False)
    return _records(batches, name, schema.names)


def read_arrow(content: Any, name: str, may_use: MayUse, is_stream: bool) -> Iterator[Record]:
    open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
    schema = open_reader(content).schema
    wanted = _wanted(schema, may_use, set())
    fields = [at for at, column in enumerate(schema.names) if wanted and column in wanted]
    content.seek(0)
    reader = open_reader(content, options=pa.ipc.IpcReadOptions(included_fields=fields))
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    return _records(batches, name, schema.names)


def _wanted(schema: Any, may_use: MayUse, bulky: set[str]) -> list[str] | None:
    """None for all columns."""
    bulky |= {field.name for field in schema if _holds_bytes(field.type)}
    unused = bulky.intersection(schema.names) - may_use(schema.names)
    return [column for column in schema.names if column not in unused] if unused else None


def _holds_bytes(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    inner = (kind.field(at).type for at in range(kind.num_fields))
    return "binary" in str(kind).partition("<")[0] or any(map(_holds_bytes, inner))


def _records(batches: Iterable[Any], name: str, names: list[str]) -> Iterator[Record]:
    """A column that was not read is still there, as null, so that positions stay true."""
    number, blank = 0, dict.fromkeys(names)
    for batch in batches:
        batch.validate(full=True)  # pyarrow trusts a file's offsets, and aborts on damaged ones
        for start in range(0, len(batch), _BATCH_ROWS):
            part = batch.slice(start, _BATCH_ROWS)
            read = part.schema.names
            for values in zip(*map(_values, part.columns), strict=True):
                number += 1
                yield Record(f"{name} row {number}", blank | dict(zip(read, values, strict=True)))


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
