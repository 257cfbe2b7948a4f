"""Escape untrusted text, so that a terminal never interprets it."""

import re

# The control characters but for tabs and line feeds, and those that reorder a line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with each control character escaped, as `\\x1b`."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
