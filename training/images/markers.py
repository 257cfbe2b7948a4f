"""An image in a turn's text is a marker that holds its key, a digest of its bytes.

So whatever hashes, compares or caches a prompt tells images apart, and needs no code for them.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

IMAGES_EDITION = 4  # runs of earlier editions could leave a column of images out
KEY_DIGITS = 15  # hexadecimal; a key fits a signed 64-bit token id
OBJECT = "\ufffc"  # Unicode's object replacement character
MARKER = re.compile(rf"{OBJECT}\[image ([0-9a-f]{{{KEY_DIGITS}}})\]")


def marker(key: str) -> str:
    return f"{OBJECT}[image {key}]"


def keys_in(turns: Iterable[Mapping[str, Any]]) -> list[str]:
    """The images of a chat, in order."""
    texts = (turn["content"] for turn in turns if OBJECT in turn["content"])
    return [key for text in texts for key in MARKER.findall(text)]


def as_parts(turn: dict[str, Any]) -> dict[str, Any]:
    """The turn as a processor's chat template takes it."""
    pieces = MARKER.split(turn["content"])
    if len(pieces) == 1:
        return turn
    parts = [
        {"type": "image"} if number % 2 else {"type": "text", "text": piece}
        for number, piece in enumerate(pieces)
        if piece
    ]
    return turn | {"content": parts}
