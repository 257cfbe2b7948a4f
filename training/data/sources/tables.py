"""Tables: finding the header under any titles, and parsing CSV and TSV lines into cells."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from typing import NamedTuple

from ...disk.csv_files import Dialect
from ...errors import UserError
from ...settings.data import Source
from .decoding import numbered
from .records import MAX_CHARACTERS, MAX_COLUMNS, TOO_LARGE, TOO_WIDE, BadRow, RawRecord

log = logging.getLogger(__name__)

HEAD_ROWS = 50
IsHeader = Callable[[list[str]], bool]
_ROW_NUMBERS_EDITION = 4  # the tokens of prompts hold their places, which must stay the same
_DELIMITERS = ",\t;|"
_MAX_SPARSITY = 100  # a short row is filled up with empty cells, so a wide header multiplies it
_SPARE_CELLS = 2_000_000
_MIN_ROWS, _NEARLY_ALL = 3, 0.9
_NAME = re.compile(r"[^\W\d][\w .()#/°-]{0,39}")


class Cells(NamedTuple):
    line: int
    cells: list[str]
    fault: str | None = None
    row: int | None = None
    """Its number in a spreadsheet, where a cell of several lines is one row."""

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read_delimited(
    parts: Iterator[str], name: str, source: Source, is_header: IsHeader
) -> Iterator[RawRecord | BadRow]:
    lines = numbered(parts)
    head = list(islice(lines, 4 * HEAD_ROWS))
    delimiter = source.delimiter
    if head and (hint := re.fullmatch(r"sep=(.)\s*", head[0][1] or "")):  # as Excel reads it
        delimiter, head = delimiter or hint[1], head[1:]
    styles = [
        (candidate, spaced)
        for candidate in delimiter or ("\t,;|" if ".tsv" in name.lower() else _DELIMITERS)
        for spaced in (False, True)
    ]
    best = max(styles, key=lambda style: _parse_score(list(_cells(head, *style)), is_header))
    dialect = "excel-semicolon" if best[0] == ";" else "plain"
    return read_table(_cells(chain(head, lines), *best), f"{name} line", source, is_header, dialect)


def read_table(
    rows: Iterator[Cells], place: str, source: Source, is_header: IsHeader, dialect: Dialect
) -> Iterator[RawRecord | BadRow]:
    head = list(islice(rows, HEAD_ROWS))
    at = _header_position(head, source, is_header)
    header = head[at].cells if at is not None else None
    if at and (title := next((row for row in head[:at] if row.filled), None)):
        log.info("%s %d is the header; %r is above it.", place, head[at].line, title.cells[0][:60])
    header_cells = header or [""] * _modal_width(head)
    if len(header_cells) > MAX_COLUMNS:
        raise UserError(f"{place} {head[at or 0].line}: {TOO_WIDE}. Keep those that are needed.")
    names, spare_cells = _names(header_cells), _SPARE_CELLS
    for row in chain(head[0 if at is None else at + 1 :], rows):
        where, filled = f"{place} {row.line}", row.filled
        if row.row not in (None, row.line) and source.edition >= _ROW_NUMBERS_EDITION:
            where += f" (row {row.row})"
        spare_cells += _MAX_SPARSITY * max(1, filled) - max(
            len(names) * bool(filled), len(row.cells)
        )
        if spare_cells < 0:
            raise UserError(
                f"{where}: under 1 in {_MAX_SPARSITY} of the table's cells is filled, which is the "
                "limit. Delete its empty columns."
            )
        if row.fault:
            yield BadRow(where, row.fault, row.cells)
        elif any(cell.strip() for cell in row.cells[len(names) :]):
            reason = f"{len(row.cells)} cells in a table of {len(names)} columns; quote its text"
            yield BadRow(where, reason, row.cells)
        elif filled and row.cells != header:  # files that were joined repeat their header
            cells = row.cells + [""] * (len(names) - len(row.cells))
            yield RawRecord(where, dict(zip(names, cells, strict=False)), dialect)


def looks_like_table(head: list[str]) -> bool:
    """Whether nearly all of these lines have as many cells. Prose and logs may have as many commas,
    so any delimiter but a tab also needs a header: words, with no space after the delimiter."""
    for delimiter in _DELIMITERS:
        rows = [row for row in _cells(numbered(iter(head)), delimiter, False) if row.filled]
        width = _modal_width(rows)
        full = [row for row in rows if len(row.cells) == width and row.filled > 1]
        if len(full) >= max(_MIN_ROWS, _NEARLY_ALL * len(rows)) and (
            delimiter == "\t" or all(map(_NAME.fullmatch, full[0].cells))
        ):
            return True
    return False


def find_header(head: list[Cells], is_header: IsHeader) -> int | None:
    """The first row that names the needed columns and has only titles above it."""
    widest = 0
    least = min(2, _modal_width(head))
    for at, row in enumerate(head):
        if not row.filled:
            widest = 0
        elif len(row.cells) > MAX_COLUMNS:
            return None
        elif row.filled > widest and row.filled >= least and is_header(_names(row.cells)):
            return at
        else:
            widest = max(widest, row.filled)
    return None


def _header_position(head: list[Cells], source: Source, is_header: IsHeader) -> int | None:
    if source.header is False:
        return None
    if (found := find_header(head, is_header)) is not None:
        return found
    width = _modal_width(head)
    if source.header is None and _by_number(source):
        return None
    full = (at for at, row in enumerate(head) if row.filled >= min(width, 2))
    return next(full, None)


def _by_number(source: Source) -> bool:
    """Whether the settings name a column by its position, as they must without a header."""
    named = source.columns.model_dump(exclude_none=True).values()
    return any(name.isdigit() for name in named) or bool(re.search(r"\{\d", str(source.format)))


def _modal_width(rows: list[Cells]) -> int:
    widths = Counter(len(row.cells) for row in rows if row.filled and not row.fault)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _names(header: list[str]) -> list[str]:
    names, seen = [], Counter[str]()
    for position, cell in enumerate(header, 1):
        name = cell.strip() or str(position)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names


def _parse_score(rows: list[Cells], is_header: IsHeader) -> tuple[bool, bool, int, int]:
    """How well a delimiter suits these rows. Of equals, the first tried wins."""
    at = find_header(rows, is_header)
    if at is not None:  # a space after each of the header's delimiters is not in the cells
        spaced = any(cell.startswith(" ") for cell in rows[at].cells[1:2])
        # A header of one column fits every delimiter, so the rows decide.
        too_wide = sum(len(row.cells) > 1 for row in rows[at:]) if len(rows[at].cells) == 1 else 0
        return True, not spaced, rows[at].filled, -too_wide
    width = _modal_width(rows)
    regular = sum(len(row.cells) == width for row in rows)
    return False, width > 1 and regular > len(rows) / 2, regular, 0


def _cells(
    lines: Iterable[tuple[int, str | None]], delimiter: str, spaced: bool
) -> Iterator[Cells]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    unread, again = iter(lines), deque[tuple[int, str | None]]()
    taken: list[tuple[int, str | None]] = []

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(unread, None)):
            taken.append(line)
            if line[1] is None:
                raise csv.Error
            yield line[1]

    def reader() -> Iterator[list[str]]:
        return csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True)

    parsed = reader()
    for row in count(1):
        taken.clear()
        try:
            cells = next(parsed, None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))  # an open quote must not swallow later rows
            parsed = reader()
            yield _unquoted(*taken[0], delimiter)._replace(row=row)
            continue
        if cells is None:
            return
        if len(taken) > 1 and not re.search(r"(?<!\r)\n", "".join(text or "" for _, text in taken)):
            cells = [cell.replace("\r\n", "\n") for cell in cells]  # Windows changed these too
        if not re.fullmatch(r"```\w*", cells[0] if len(cells) == 1 else ""):
            yield Cells(taken[0][0], cells, row=row)


def _unquoted(number: int, line: str | None, delimiter: str) -> Cells:
    if line is None:
        return Cells(number, [], TOO_LARGE)
    cells = line.rstrip("\r\n").split(delimiter)
    if delimiter == "\t":  # most TSV files have no quoting, so their quotes are text
        return Cells(number, cells)
    return Cells(number, cells, 'a quote is not closed, or not doubled ("") inside a cell')
