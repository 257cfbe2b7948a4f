"""The one CSV writer. A spreadsheet that opens its files runs no cell as a formula."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Literal

from .files import replacing

Dialect = Literal["plain", "excel", "excel-semicolon"]
"""Excel needs a byte order mark to read UTF-8. In much of Europe it also needs semicolons, and
decimal commas."""

BOM = "\ufeff"
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_HARMLESS = re.compile(  # a sign, a number, or an amount such as -1 234,50 €
    r"[+-]([\d.,]+(e[+-]?\d+)?%?)?|-[$£€]?\d[\d.,’ \xa0\u202f]*[%$£€]?", re.IGNORECASE | re.ASCII
)


def write_csv(
    path: Path, header: Iterable[str], rows: Iterable[Iterable[object]], dialect: Dialect = "plain"
) -> None:
    """Stream `rows` into `path`, atomically."""
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        file.writelines(csv_lines(header, rows, dialect))


def csv_lines(
    header: Iterable[str], rows: Iterable[Iterable[object]], dialect: Dialect
) -> Iterator[str]:
    delimiter, point = (";", ",") if dialect == "excel-semicolon" else (",", ".")
    if dialect != "plain":
        yield BOM
    for row in chain([header], rows):
        cells = (str(one).replace(".", point) if isinstance(one, float) else one for one in row)
        csv.writer(line := io.StringIO(), delimiter=delimiter).writerow(map(csv_cell, cells))
        yield line.getvalue()


def csv_cell(value: object) -> str:
    """None is empty, and a structure is JSON. Text that begins like a formula gets a `'`."""
    if value is None:
        return ""
    is_json = isinstance(value, bool | list | dict)
    text = json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text
