"""Keeps secrets out of what is sent to others. Hide them first: escaping changes their text."""

import os
import re

_SECRET_NAME = re.compile(r"TOKEN$|SECRET|PASSWORD|_KEY$|_KEY_ID$|AUTH_STRING")
_CREDENTIAL = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/@\s]+(?=@)")
_SHORTEST_SECRET = 8  # a shorter value, such as "1", would match by accident


def without_secrets(text: str) -> str:
    """Tokens stay out of settings, but data and a model's answers can hold anything."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "[hidden]")
    return _CREDENTIAL.sub("[hidden]", text)
