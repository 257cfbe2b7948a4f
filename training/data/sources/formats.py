"""Detect a file's format, by its content first and its name second, and read it."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import Any

from ...errors import UserError
from ...settings.data import Columns, Source
from .compression import decompressed
from .decoding import decode
from .documents import read_documents
from .json_files import is_object, read_json
from .locations import is_image
from .records import BadRow, MayUse, RawRecord
from .tables import HEAD_ROWS, IsHeader, looks_like_table, read_delimited

_SHEETS_EDITION = 4  # earlier runs learnt such a file as plain text
_CORRUPTION_ERRORS = (
    *(EOFError, gzip.BadGzipFile, zlib.error),
    *(zipfile.BadZipFile, NotImplementedError, SyntaxError),  # a workbook's archive and its XML
    UnicodeDecodeError,  # of a column's name
)
_UNSUPPORTED_MAGIC = {
    b"\xd0\xcf\x11\xe0": "an old or locked Office file. Save it as xlsx or CSV",
    b"%PDF-": "a PDF. Extract its text first",
    b"\xfd7zXZ": "packed with xz. Unpack it, or use gzip or zstd",
    b"BZh91AY": "packed with bzip2. Unpack it, or use gzip or zstd",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def read_records(
    stored: Any, name: str, source: Source, is_header: IsHeader, may_use: MayUse
) -> Iterator[RawRecord | BadRow]:
    """`is_header` tells whether a table's row names the columns that are needed."""
    try:
        yield from _read(stored, name, source, is_header, may_use)
    except MemoryError:
        raise UserError(
            f"{name} has a part that does not fit in memory. Save it as JSONL."
        ) from None
    except Exception as error:
        library = type(error).__module__.partition(".")[0]
        is_unparsed = type(error) is OSError and error.errno is None  # as pyarrow reports it
        if (
            is_unparsed
            or isinstance(error, _CORRUPTION_ERRORS)
            or library in ("pyarrow", "zstd", "zstandard")
        ):
            raise UserError(f"{name} is damaged ({error}). Copy or export it again.") from error
        raise


def _read(
    stored: Any, name: str, source: Source, is_header: IsHeader, may_use: MayUse
) -> Iterator[RawRecord | BadRow]:
    if is_image(name):  # its folder is its label
        path = PurePosixPath(name)
        label = {"label": path.parent.name} if path.parent.name else {}
        return iter([RawRecord(name, {"image": path.name} | label)])
    head, content = decompressed(stored, name)
    for magic, what in _UNSUPPORTED_MAGIC.items():
        if head.startswith(magic):
            raise UserError(f"{name} is {what}.")
    if not head.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff", b"PK\x03\x04")):
        text = decode(content, name, source.encoding)
        records = _read_text(text.lines, name, source, is_header)
        return records if text.is_plain else map(_from_excel, records)
    content = content if content.seekable() else io.BytesIO(content.read())
    if head.startswith(b"PK"):
        from .workbooks import read_workbook

        return read_workbook(content, name, source, is_header)
    from .columnar import read_arrow, read_parquet

    if head.startswith(b"PAR1"):
        return read_parquet(content, name, may_use)
    return read_arrow(content, name, may_use, is_stream=not head.startswith(b"ARROW1"))


def _read_text(
    parts: Iterator[str], name: str, source: Source, is_header: IsHeader
) -> Iterator[RawRecord | BadRow]:
    first = next(parts, "")
    parts = chain([first] if first else [], parts)
    if first.count("\0") > len(first) // 5:
        raise UserError(
            f"{name} is not a text file. Save it as JSONL, CSV, xlsx or plain text, or set "
            "data.encoding (utf-16-le or utf-16-be, for UTF-16 without a BOM)."
        )
    suffix = re.sub(r"\.(gz|zstd?)$", "", name.lower()).rpartition(".")[2]
    if suffix in ("parquet", "arrow", "xlsx"):
        raise UserError(f"{name} is not the {suffix} file that its name says. Export it again.")
    if suffix in ("json", "jsonl", "ndjson") or _opens_json(first, suffix):
        return read_json(parts, name)
    cells = re.split(r"[\t;,]", first.strip().replace('"', ""))
    has_columns = source.delimiter or source.columns not in (Columns(), Columns(text="text"))
    are_names = "\t" in first or all(re.fullmatch(r"[\w.-]+", cell) for cell in cells)
    has_header = len(first) < 1000 and len(cells) > 1 and are_names and is_header(cells)
    if suffix in ("csv", "tsv") or has_columns or has_header:
        return read_delimited(parts, name, source, is_header)
    head = list(islice(parts, HEAD_ROWS)) if _may_be_a_sheet(name, suffix, source) else []
    if looks_like_table(head):
        return read_delimited(chain(head, parts), name, source, is_header)
    return read_documents(chain(head, parts), name, source.documents)


def _from_excel(record: RawRecord | BadRow) -> RawRecord | BadRow:
    if isinstance(record, RawRecord) and record.dialect == "plain":
        return record._replace(dialect="excel")
    return record


def _may_be_a_sheet(name: str, suffix: str, source: Source) -> bool:
    """Spreadsheets also save as .txt. Within a corpus, such a file is a document."""
    is_alone = suffix == "txt" and PurePosixPath(source.location).name == name
    is_undecided = source.columns == Columns() and source.documents == "file"
    return is_alone and is_undecided and source.edition >= _SHEETS_EDITION


def _opens_json(line: str, suffix: str) -> bool:
    is_array = re.match(r'\s*\[\s*($|\{\s*")', line) is not None
    return is_object(line) or (is_array and suffix != "md")
