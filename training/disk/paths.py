"""Paths as users write them."""

import os
from pathlib import Path


def at_home(named: str) -> str:
    """`named` with `~` spelt out. Unlike pathlib, this leaves the `~draft` of no user as it is."""
    return str(Path(os.path.expanduser(named)))  # noqa: PTH111
