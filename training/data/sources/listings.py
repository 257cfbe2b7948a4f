"""Read the user's JSONL files of tests, questions and prompts, as training data is read."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from ...errors import UserError
from .compression import decompressed
from .decoding import decode
from .json_files import read_json
from .records import BadRow, RawRecord

Parsed = TypeVar("Parsed")


def parse_rows(file: str, parse: Callable[[dict[str, Any]], Parsed]) -> list[Parsed]:
    """`parse` raises ValueError for a row that it cannot use."""
    try:
        with Path(file).expanduser().open("rb") as stored:
            _, content = decompressed(stored, file)
            rows = [_parse(row, parse) for row in read_json(decode(content, file).lines, file)]
    except (OSError, EOFError) as error:
        raise UserError(f"{file} cannot be read ({error}). Name a JSONL file.") from None
    if not rows:
        raise UserError(f"{file} has no rows. Write one JSON object a line.")
    return rows


def as_typed(value: Any) -> Any:
    """A number with decimals as the file spells it, since an answer of 1.50 is not 1.5."""
    if isinstance(value, list):
        return [as_typed(item) for item in value]
    return getattr(value, "typed", value)


def _parse(row: RawRecord | BadRow, parse: Callable[[dict[str, Any]], Parsed]) -> Parsed:
    try:
        if isinstance(row, BadRow):
            raise ValueError(row.reason)
        json.dumps(row.fields, ensure_ascii=False).encode()
        return parse(row.fields)
    except UnicodeEncodeError:
        problem = "it holds bytes that are not text"
    except ValidationError as error:
        details = max(error.errors(), key=lambda details: details["type"] != "string_type")
        problem = f"{details['loc'][0]}: {details['msg'].removeprefix('Value error, ')}"
    except ValueError as error:
        problem = str(error)
    sentence = problem if problem.endswith((".", "?")) else f"{problem}."
    raise UserError(f"{row.where}: {sentence} Fix the row.")
