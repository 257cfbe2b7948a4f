"""The pages of the manual, and their code blocks."""

import re
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[1]
DEFAULT_URL = "http://127.0.0.1:8000/v1"
"""Of `fournee serve`. A test replaces it with that of a server which it has started."""
FENCE = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    file: str
    """Where the reader saves it, if its fence has a `title`."""
    text: str


def pages():
    found = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *CHECKOUT.glob("docs/**/*.md")]
    return sorted(str(path.relative_to(CHECKOUT)) for path in found)


def all_blocks(page):
    return [Block(*found) for found in FENCE.findall((CHECKOUT / page).read_text("utf-8"))]


def blocks(page, language):
    """Those that are typed or run, as opposed to saved."""
    return [one.text for one in all_blocks(page) if one.language == language and not one.file]
