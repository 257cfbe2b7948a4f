"""`fournee preview`: from the command's arguments to the settings and the tokenizer it uses."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...training.data.tokens.tokenizer import context_of, load_tokenizer
from ...training.errors import UserError
from ...training.settings.experiment import Experiment
from ..config.params import from_overrides, load_experiment
from ..workspace.layout import Layout
from ..workspace.root import enter_workspace

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def preview_settings(
    file: str | None, model: str | None, experiment: str | None, overrides: Sequence[str]
) -> Experiment:
    if not file and not experiment:
        raise UserError("Name a file to preview, or an experiment with --experiment.")
    for override in overrides:
        if not override.lstrip().startswith(("data", "tokenizer", "model")):
            raise UserError(f"--set {override[:80]}: a preview reads data and tokenizer settings.")
    named = {"data.source": file, "model.name": model or (None if experiment else DEFAULT_MODEL)}
    given = [
        f"{key}={json.dumps(_absolute(name) if experiment else name, ensure_ascii=False)}"
        for key, name in named.items()
        if name
    ]
    if experiment:
        return load_experiment(enter_workspace(), experiment, [*given, *overrides])
    return from_overrides([*given, *overrides])


def preview_tokenizer(settings: Experiment, experiment: str | None) -> Any:
    own, model = settings.tokenizer, settings.model
    if own.is_trained(model.name or model.experiment):
        folder = experiment and Layout(Path(), experiment).trained_tokenizer
    elif model.experiment and not own.name:
        folder = Layout(Path(), model.experiment).model
    else:
        owner = own if own.name else model
        return load_tokenizer(owner.name or "", owner.revision)
    if folder and (folder / "tokenizer.json").is_file():
        return load_tokenizer(folder)
    log.warning("Its tokenizer is not made yet, so that of %s stands in.", DEFAULT_MODEL)
    return load_tokenizer(DEFAULT_MODEL)


def preview_context(settings: Experiment, tokenizer: Any) -> int | None:
    model = settings.model
    if model.experiment:
        export = Layout(Path(), model.experiment).model
        return context_of(tokenizer, str(export)) if export.is_dir() else None
    return context_of(tokenizer, model.name, model.revision) if model.name else None


def _absolute(name: str) -> str:
    """A path as typed starts at the working directory, and one in settings at the workspace."""
    return str(Path(name).absolute()) if Path(name).exists() else name
