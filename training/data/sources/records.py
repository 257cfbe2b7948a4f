"""What every reader yields, and the size limits that all of them enforce."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...disk.csv_files import Dialect
from ...errors import UserError

MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 64
MAX_COLUMNS, MAX_SHEET_ROWS = 16_384, 1_048_576  # Excel's own
MAX_BLANK_LINES = MAX_SHEET_ROWS  # in a row. A sheet saved as CSV may end in that many
TOO_WIDE = f"more than {MAX_COLUMNS:,} columns, the limit for one row"
TOO_LARGE = f"more than {MAX_CHARACTERS:,} characters, the limit for one row"
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep, the limit for one row"

MayUse = Callable[[Sequence[str]], set[str]]
"""Which of a file's columns a row could be made from."""


class RawRecord(NamedTuple):
    where: str
    """Such as `chats.jsonl line 212`."""
    fields: dict[str, Any]
    dialect: Dialect = "plain"
    """The CSV that the program which saved its file will open."""


class ClassNumber(int):
    """A value of a `ClassLabel` column, as Hub data sets have them."""

    name: str


class BadRow(NamedTuple):
    where: str
    reason: str
    content: Any = None
    """The original content, to be saved with the reason."""


class RowError(Exception):
    """A fault of one row. Whoever catches it knows the file and the line."""


class ExpansionLimit(NamedTuple):
    """How much larger than its file the data may be: a guard against decompression bombs."""

    ratio: int
    allowance: int
    """Bytes that any file may expand to, however small it is."""
    remedy: str

    def max_bytes(self, stored: int) -> int:
        return self.allowance + self.ratio * stored

    def check(self, name: str, stored: int, expanded: int) -> None:
        if expanded > self.max_bytes(stored):
            raise UserError(
                f"{name} expands to more than {self.ratio:,} times its size, the limit for its "
                f"format. If it really holds that much, {self.remedy}."
            )


COMPRESSED = ExpansionLimit(200, 8 << 20, "unpack it first")
WORKBOOK = ExpansionLimit(100, 8 << 20, "save it as CSV")
COLUMNAR = ExpansionLimit(1000, 64 << 20, "save it as JSONL")  # it stores a repeated value once
