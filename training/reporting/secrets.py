"""The last guard on text that is quoted to others: rows, answers and the user's own prose.

Settings go by public_settings.py. Hide secrets first: escaping changes their text.
"""

import os
import re
from pathlib import Path

_SECRET_NAME = re.compile(r"TOKEN$|SECRET|PASSWORD|_KEY$|_KEY_ID$|AUTH_STRING")
_CREDENTIAL = re.compile(r"\bhf_[A-Za-z0-9]{20,}|\bsk-[\w-]{20,}|(?<=://)[^/@\s]+(?=@)")
_SHORTEST_SECRET = 8  # a shorter value, such as "1", would match by accident
_FOLDERS = re.compile(r"(?<![\w.:/<~-])~?/(?:[\w.@+-]+/)+")


def without_secrets(text: str) -> str:
    """Also without this user's own folders, though `/usr/bin/` in an answer stays."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "[hidden]")
    own = tuple(f"{folder}/" for folder in (Path.cwd(), Path.home(), "/home", "/Users"))
    text = _FOLDERS.sub(lambda found: "…/" if found[0].startswith(own) else found[0], text)
    return _CREDENTIAL.sub("[hidden]", text)


def without_folders(message: str) -> str:
    """For a library's error message, in which every path is local."""
    return _FOLDERS.sub("…/", message)
