"""Writes the user's rows with their predictions, as CSV or JSON Lines."""

import base64
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, starmap
from typing import TYPE_CHECKING, Any, Literal

from ..data.sources.json_files import Decimal
from ..disk.csv_files import csv_lines
from .inputs import InputRow, InputTable

if TYPE_CHECKING:
    from .predictor import RowResult

Format = Literal["csv", "jsonl"]
_ADDED = ("prediction", "confidence", "reasoning", "error", "unparsed")


@dataclass
class ResultSummary:
    """What the predictions came to. An added column is written only if some row fills it."""

    filled: set[str] = field(default_factory=lambda: {"prediction"})
    errors: int = 0
    first_error: str | None = None

    def add(self, row: InputRow, result: "RowResult") -> None:
        added = _added(row, result)
        self.filled |= {name for name, value in added.items() if value is not None}
        self.errors += result.error is not None
        self.first_error = self.first_error or added["error"]

    def column_names(self, inputs: InputTable) -> dict[str, str]:
        """The name of each added column. The user's own columns keep theirs."""

        def free(name: str) -> str:
            spellings = (name if number == 1 else f"{name}_{number}" for number in count(1))
            return next(spelling for spelling in spellings if spelling not in inputs.columns)

        return {name: free(name) for name in _ADDED if name in self.filled}


def lines(
    results: Iterable[tuple[InputRow, "RowResult"]],
    inputs: InputTable,
    names: dict[str, str],
    file_format: Format,
) -> Iterator[str]:
    def record_of(row: InputRow, result: "RowResult") -> dict[str, Any]:
        added = _added(row, result)
        return row.fields | {name: added[key] for key, name in names.items()}

    records = starmap(record_of, results)
    if file_format == "jsonl":
        return (_json(record) + "\n" for record in records)
    header = [*inputs.columns, *names.values()]
    rows = ([_cell(record.get(name)) for name in header] for record in records)
    return csv_lines(header, rows, inputs.dialect)


def _added(row: InputRow, result: "RowResult") -> dict[str, Any]:
    error = result.error and f"{row.where}: {result.error}"
    return dict(result) | {"error": error, "unparsed": row.unparsed}


def _cell(value: Any) -> Any:
    if isinstance(value, Decimal | list | dict):
        return _json(value)
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def _json(value: Any) -> str:
    """Unlike `json.dumps`, this keeps a number's digits as typed, and writes NaN as null."""
    if isinstance(value, Decimal):
        return value.typed
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(str(k))}: {_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    return json.dumps(_cell(value), ensure_ascii=False, default=str)
