"""A table as plain text. No cell is cut or wrapped, so that names can be copied from it."""

from collections.abc import Sequence


def columns(rows: Sequence[Sequence[str]]) -> str:
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
