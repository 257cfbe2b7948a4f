"""Excel workbooks, with each cell as the sheet shows it."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from ...errors import UserError
from ...settings.data import Source
from .records import MAX_SHEET_ROWS, WORKBOOK, BadRow, RawRecord
from .tables import HEAD_ROWS, Cells, IsHeader, find_header, read_table

_MAX_BYTES = 1 << 30


def read_workbook(
    content: Any, name: str, source: Source, is_header: IsHeader
) -> Iterator[RawRecord | BadRow]:
    _refuse_huge(content, name)
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
    except (KeyError, OSError) as error:
        raise UserError(f"{name} is an archive, not an xlsx workbook. Unpack it first.") from error
    sheet = _sheet(book, name, source.sheet, is_header)
    place = f"{name} sheet {sheet.title} row"
    dialect = "excel-semicolon" if source.delimiter == ";" else "excel"
    return read_table(_rows(sheet, name), place, source, is_header, dialect)


def _refuse_huge(content: Any, name: str) -> None:
    """All of a workbook's text is held in memory. `zipfile` gives no more than a part declares."""
    with zipfile.ZipFile(content) as archive:
        expanded = sum(part.file_size for part in archive.infolist())
    WORKBOOK.check(name, content.seek(0, io.SEEK_END), expanded)
    if expanded > _MAX_BYTES:
        raise UserError(f"{name} expands to more than 1 GiB, the limit for xlsx. Save it as CSV.")


def _sheet(book: Any, name: str, wanted: str | None, is_header: IsHeader) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if wanted in sheets:
        return sheets[wanted]
    heads = {title: list(islice(_rows(sheet, name), HEAD_ROWS)) for title, sheet in sheets.items()}
    filled = [title for title, head in heads.items() if any(row.filled for row in head)]
    known = [title for title in filled if find_header(heads[title], is_header) is not None]
    candidates = known or filled or list(sheets)[:1]
    if wanted or len(candidates) != 1:
        raise UserError(f"{name} has the sheets {', '.join(sheets)}. Set data.sheet to one.")
    return sheets[candidates[0]]


def _rows(sheet: Any, name: str) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs state a size that leaves rows out
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > MAX_SHEET_ROWS:
            raise UserError(
                f"{name} has a row beyond {MAX_SHEET_ROWS:,}, the limit for xlsx. Export it again."
            )
        yield Cells(number, [_displayed(cell) for cell in row])


def _displayed(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # #N/A and other error values
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return unescape(str(value))
    if style := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
        whole, decimals, percent = style.groups("")
        width = len(whole) + len(decimals) + bool(decimals)
        return f"{value * (100 if percent else 1):0{width}.{len(decimals)}f}{percent}"
    return f"{value:.15g}"
