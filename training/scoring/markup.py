"""Turn the fixed text that a template renders around an answer into regular expressions."""

import re
from collections.abc import Iterable
from itertools import takewhile

TAG = re.compile(r"<[^<>\n]{1,48}>|\[/?[A-Z_]{3,}\]")
CALL_ID = "call00001"  # Mistral's templates insist on nine characters
_ATOM = re.compile(rf"{TAG.pattern}|\w+|\S")


def atoms(text: str) -> list[str]:
    """Split into tags, words and punctuation. Whitespace is dropped, as models vary it."""
    return _ATOM.findall(text)


def common_prefix(parts: Iterable[list[str]]) -> list[str]:
    columns = zip(*parts, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def common_suffix(parts: Iterable[list[str]]) -> list[str]:
    return common_prefix(part[::-1] for part in parts)[::-1]


def pattern_of(parts: list[str]) -> str:
    """A pattern that matches `parts` with any spacing, and any call's id or number."""
    wild = (
        r"[\w.:-]+" if part == CALL_ID else r"\d+" if part.isdecimal() else re.escape(part)
        for part in parts
    )
    return r"\s*".join(wild)
