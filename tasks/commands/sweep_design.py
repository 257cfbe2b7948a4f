"""A sweep as it was asked for, checked before any trial runs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ...training.diagnosis.search_space import Dimension
from ...training.diagnosis.sweep_results import DEPTH, Ranking
from ...training.disk.digests import digest_of
from ...training.disk.stored import StoredRecord
from ...training.errors import UserError, did_you_mean
from ...training.settings.experiment import Experiment
from ...training.settings.train import LENGTHS
from ..config.params import Params, check_name
from ..config.validation import kinds_at

Search = Literal["grid", "random", "bayes"]
_SEARCHES: tuple[Search, ...] = ("grid", "random", "bayes")
_DATA_STAGES = ("download", "tokenizer", "tokenize")
_SIZE_KEYS = {f"train.{key}" for key in (*LENGTHS, "batch_size", "batch_tokens")}
_SHARED_VALIDATION_TOKENS = 32_768


class Design(StoredRecord):
    """All that makes trials comparable. More trials may be asked for later, but none of this."""

    experiment: str
    overrides: tuple[str, ...]
    space: tuple[Dimension, ...]
    search: Search
    objective: Ranking

    @property
    def default_name(self) -> str:
        return f"{self.experiment[:60]}-sweep-{digest_of(self.model_dump(mode='json'))[:4]}"

    @property
    def grid_size(self) -> int:
        return math.prod(len(dimension.values) for dimension in self.space)

    def overrides_for(self, values: dict[str, str]) -> list[str]:
        return [*self.overrides, *(f"{key}={value}" for key, value in values.items())]


def design_sweep(
    root: Path, experiment: str, vary: Sequence[str], overrides: Sequence[str], search: str | None
) -> Design:
    space = tuple(map(Dimension.parse, vary))
    keys = [dimension.key for dimension in space]
    if not keys or len(set(keys)) < len(keys):
        raise UserError("Give --vary once for each setting, as in --vary train.lr=1e-5..1e-3.")
    params = Params.read(root)
    first = [f"{dimension.key}={dimension.values[0]}" for dimension in space]
    changed: set[str] = set()
    for dimension in space:
        tried = [f"{dimension.key}={value}" for value in dimension.values]
        changed |= _stages_changed(
            dimension, [params.load(experiment, [*overrides, *first, one]) for one in tried]
        )
    validation = params.load(experiment, [*overrides, *first]).validation
    # Loss per token means nothing across tokenizers or validation sets; bits per byte does.
    own_scale = changed & set(_DATA_STAGES) or any(key.startswith("validation") for key in keys)
    by_loss = validation.every != "never" and not own_scale and DEPTH not in keys
    if by_loss and validation.tokens is None and set(keys) & _SIZE_KEYS:
        # By default a longer run validates on more tokens, and trials must share theirs.
        overrides = [*overrides, f"validation.tokens={_SHARED_VALIDATION_TOKENS}"]
    return Design(
        experiment=experiment,
        overrides=tuple(overrides),
        space=space,
        search=_search(search, space),
        objective="validation_loss" if by_loss else "bits_per_byte",
    )


def claim(folder: Path, name: str, design: Design) -> None:
    """Keep the design under its name, or refuse if another sweep has that name."""
    check_name(name)
    check_name(f"{name}-0000")  # its trials' names are longer
    path = folder / "design.json"
    if path.exists() and Design.read(path) != design:
        raise UserError(
            f"The sweep {name} searches something else. Repeat its command to resume it, or "
            "give this one another --name."
        )
    design.write(path)


def takes_whole_numbers(dimension: Dimension) -> bool:
    kinds = kinds_at(tuple(dimension.key.split(".")))
    whole_ends = all(float(end).is_integer() for end in dimension.values)
    return float not in kinds and whole_ends


def _stages_changed(dimension: Dimension, variants: list[Experiment]) -> set[str]:
    changed = {
        stage
        for stage in (*_DATA_STAGES, "train")
        if any(variant.identity(stage) != variants[0].identity(stage) for variant in variants)
    }
    if not changed:
        raise UserError(
            f"--vary {dimension.key}: these values all train the same model, so there is nothing "
            "to choose between. Vary a setting of model, data, tokenizer or train."
        )
    return changed


def _search(asked: str | None, space: tuple[Dimension, ...]) -> Search:
    ranges = [dimension.key for dimension in space if dimension.is_range]
    if asked is None:
        return "bayes" if ranges else "grid"
    if asked == "grid" and ranges:
        raise UserError(f"A grid needs choices, and {ranges[0]} is a range. List its values.")
    if asked not in _SEARCHES:
        hint = did_you_mean(asked, _SEARCHES)
        raise UserError(f"--search is {asked!r}.{hint} Choose grid, random or bayes.")
    return asked
