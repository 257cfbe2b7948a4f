"""Parquet and Arrow files, a few rows at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .records import Record

_BATCH_ROWS = 256


def read_parquet(content: Any, name: str) -> Iterator[Record]:
    file = pq.ParquetFile(content, pre_buffer=False, buffer_size=1 << 22)
    return _records(file.iter_batches(_BATCH_ROWS, use_threads=False), name)


def read_arrow(content: Any, name: str, is_stream: bool) -> Iterator[Record]:
    if is_stream:
        return _records(pa.ipc.open_stream(content), name)
    file = pa.ipc.open_file(content)
    return _records(map(file.get_batch, range(file.num_record_batches)), name)


def _records(batches: Iterable[Any], name: str) -> Iterator[Record]:
    number = 0
    for batch in batches:
        batch.validate(full=True)  # pyarrow trusts a file's offsets, and aborts on damaged ones
        for start in range(0, len(batch), _BATCH_ROWS):
            part = batch.slice(start, _BATCH_ROWS)
            for values in zip(*map(_values, part.columns), strict=True):
                number += 1
                yield Record(
                    f"{name} row {number}", dict(zip(part.schema.names, values, strict=True))
                )


def _values(column: Any) -> list[Any]:
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):  # a date in the year 50,000 fails only a row that uses it
        return list(column)
