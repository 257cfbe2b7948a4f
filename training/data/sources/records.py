"""What every reader yields, and the limits that all of them keep."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 64
MAX_COLUMNS, MAX_SHEET_ROWS = 16_384, 1_048_576  # Excel's own
MAX_BLANK_LINES = MAX_SHEET_ROWS  # in a row. A sheet saved as CSV may end in that many
TOO_WIDE = f"more than {MAX_COLUMNS:,} columns, the limit for one row"
TOO_LARGE = f"more than {MAX_CHARACTERS:,} characters, the limit for one row"
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep, the limit for one row"

MayUse = Callable[[Sequence[str]], set[str]]
"""Which of a file's columns a row could be made from."""


class Record(NamedTuple):
    where: str
    """Such as `chats.jsonl line 212`."""
    fields: dict[str, Any]


class BadRow(NamedTuple):
    where: str
    reason: str
    content: Any = None
    """What stood there, to be saved beside the reason."""


class RowError(Exception):
    """A fault of one row. Whoever catches it knows the file and the line."""
