"""Rejection sampling: a chain of ordinary experiments, each trained on what the last one kept."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..tasks.config.params import load_experiment
from ..tasks.workspace.layout import Layout
from ..tasks.workspace.root import enter_workspace
from ..training.errors import UserError
from ..training.evaluation.generation.results import Generations
from ..training.settings.experiment import Experiment
from ..training.settings.rounds import RoundSettings
from .finish import finishing
from .pipeline import run_experiment
from .server import prefect_server

# The export's tokenizer holds the template. These say how the rest of a row becomes tokens.
_TOKENIZING = {"max_length", "too_long", "loss_on", "system_prompt", "separator"}


@finishing()
def run_rounds(name: str, overrides: Sequence[str] = ()) -> Layout:
    """Train `name`, then each of its rounds. Returns the last, the only one that is pushed."""
    root = enter_workspace()
    settings = load_experiment(root, name, overrides)
    if not (rounds := settings.rounds):
        raise UserError(f"{name} has no rounds. Give it `rounds: {{scorer: FILE.py:FUNCTION}}`.")
    if settings.model.lora and settings.model.lora.export == "adapter":
        raise UserError("Each round starts from a whole model: set model.lora.export: merged.")
    with prefect_server():
        from prefect import flow

        @flow(name="fournee-rounds", flow_run_name=f"{name}-rounds")
        def train_rounds() -> str:
            first = latest = run_experiment(name, overrides)
            for number in range(1, rounds.count + 1):
                changes = [*overrides, *next_round(settings, rounds, Layout(root, latest))]
                latest = run_experiment(name, changes, as_name=f"{first}-round-{number}")
            return latest

        return Layout(root, train_rounds())


def next_round(settings: Experiment, rounds: RoundSettings, before: Layout) -> list[str]:
    """The overrides that turn the experiment into the round after `before`."""
    sampled = Generations.read(before.generations).rounds[-1]
    if not sampled.kept:
        raise UserError(
            f"{before.name} gave nothing to train on: {sampled.valid} of its {sampled.sampled} "
            "answers were valid, and none was kept. Check the scorer, lower rounds.min_reward, or "
            "raise rounds.candidates or rounds.max_new_tokens."
        )

    def kept(section: Any, keys: set[str]) -> dict[str, Any]:
        return section.model_dump(mode="json", include=keys, exclude_defaults=True)

    inside = Layout(Path(), before.name)  # paths from the workspace, which may move
    train = {"lr": rounds.lr, "passes": rounds.passes, "batch_size": rounds.batch_size}
    train |= {"schedule": "constant", "warmup": 0, "export": "last"}
    # A model can write what no row may hold, such as a token of its template.
    data = {"source": inside.samples.as_posix(), "test_size": 0, "on_bad_row": "skip"}
    sections = {
        "model": {"experiment": before.name} | kept(settings.model, {"lora"}),
        "data": data | kept(settings.data, _TOKENIZING),
        "tokenizer": kept(settings.tokenizer, {"special_tokens"}),
        "train": train | kept(settings.train, {"precision", "seed", "callbacks"}),
        "rounds.after": inside.generations.as_posix(),
    }
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in sections.items()]
