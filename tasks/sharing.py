"""Experiments with the same data settings prepare it, and keep it on disk, once."""

from collections.abc import Callable
from pathlib import Path

from ..training.data.shelf import shelved
from .layout import Layout
from .resolved import stage_identity


def build_once(layout: Layout, stage: str, output: Path, build: Callable[[Path], object]) -> None:
    """`build` works outside `output`, which DVC deletes, so what it finished outlives a kill."""
    entry = layout.root / ".fournee" / "store" / f"{stage}-{stage_identity(layout, stage)}"
    shelved(entry, build, output)
