"""The file that `predict` or `evaluate --data` is given, and the settings that read it."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ...training.disk.files import expand_home
from ...training.errors import UserError
from ...training.settings.credentials import refuse_credentials_in
from ...training.settings.data import Source
from ..config.params import from_overrides
from ..workspace.job import Job

FILE_SETTINGS = ("subset", "split", "revision", "encoding", "delimiter", "header", "sheet")
"""These describe one file, so a new file never takes them from the training data."""


def anchored(name: str) -> str:
    """A path as typed starts at the working directory, which entering the workspace changes."""
    if not name.strip():
        raise UserError("The file's name is empty. Name a file.")
    refuse_credentials_in(name, "The file's URL")
    is_local = Source(source=name).place == "local"
    return str(Path(expand_home(name)).absolute()) if is_local and "://" not in name else name


def data_settings(file: str, overrides: Sequence[str], allowed: Collection[str]) -> dict[str, Any]:
    """`source`, and the validated settings of `data` that `overrides` give."""
    for override in overrides:
        section, _, keys = override.partition("=")[0].strip().partition(".")
        if section != "data" or keys.partition(".")[0] not in allowed:
            raise UserError(
                f"--set {override[:80]}: here it can only say how the file is read, with data."
                f"{', '.join(allowed)}."
            )
    source = f"data.source={json.dumps(file, ensure_ascii=False)}"
    data = from_overrides(["model.name=unused", source, *overrides]).data
    return {key: getattr(data, key) for key in data.model_fields_set}


def require_model(job: Job) -> None:
    layout = job.layout
    if not (layout.summary.exists() and layout.model.exists()):
        raise UserError(f"{layout.name} has no model yet. Run `fournee run {layout.name}`.")
    require_data(job)


def require_data(job: Job) -> None:
    """The prepared training data says how a new file's rows become prompts."""
    layout = job.layout
    if not all((folder / "summary.json").is_file() for folder in (layout.rows, layout.tokens)):
        raise UserError(
            f"{layout.name} has no prepared data here. Run `fournee run {layout.name} --until "
            "tokenize`, which trains nothing."
        )
