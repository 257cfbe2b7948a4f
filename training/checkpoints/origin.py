"""What decides a run's weights. A checkpoint of another origin is refused."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from ..errors import UserError
from ..parallel import shards
from ..recipe import Recipe
from ..records import Event
from ..settings.train import EXTENDABLE, TrainSettings
from .state import STATE_FILE, RunState

WEIGHTS = "the starting weights"
FINGERPRINT, STEP_COUNT = "the run's fingerprint", "the step count"

_NEW_IN_AN_EXTENSION = EXTENDABLE | {"train.after", "validation.tokens", FINGERPRINT, STEP_COUNT}

_VALUES_A_TENSOR = 4096
_first_seen: WeakKeyDictionary[nn.Module, dict[Path, str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Origin:
    facts: dict[str, Any]
    settle: Callable[[TrainSettings], Recipe]
    weights_may_differ: bool = False

    def check(self, checkpoint: Path) -> list[Event]:
        """Refuse a checkpoint of another run. Returns what is odd about one that is accepted."""
        state = RunState.read(checkpoint / STATE_FILE)
        theirs, ours = self._spelt_out(state.origin), self._spelt_out(self.facts)
        then, now = theirs.pop(WEIGHTS, None), ours.pop(WEIGHTS, None)  # older ones lack it
        keys = theirs.keys() | ours.keys()
        if (after := ours.get("train.after")) and after["run"] == theirs.get(FINGERPRINT):
            keys -= _NEW_IN_AN_EXTENSION
        for key in sorted(keys):
            if theirs.get(key) != ours.get(key):
                was, became = (side.get(key, "its default") for side in (theirs, ours))
                raise UserError(
                    f"{checkpoint} belongs to another run: {key} was {was}, and is now {became}. "
                    "Put it back to go on from this checkpoint, or start a new run without it."
                )
        if not then or not now or then == now:
            return []
        if not self.weights_may_differ:
            raise UserError(
                f"{checkpoint} was trained from another base model than this one. Load that model "
                "to go on from it, or give this run a folder of its own."
            )
        message = (
            f"This run began with other weights than the model has. Those of {checkpoint} replace "
            "them. If this is meant as a new run, give it a folder of its own."
        )
        return [Event(step=state.step, kind="other_weights", message=message)]

    def _spelt_out(self, facts: dict[str, Any]) -> dict[str, Any]:
        """So that a default is the same whether it was written or not."""
        given = {key: value for key, value in facts.items() if key in TrainSettings.model_fields}
        others = {key: value for key, value in facts.items() if key not in given}
        return others | self.settle(TrainSettings(**given)).identity("train")


def weights_digest(model: nn.Module) -> str:
    """Of the first values of each weight, which leaves out the random rows of added tokens.

    Beside frozen weights, trained ones are left out too: an adapter starts at random.
    """
    weights = [p for p in model.parameters() if not p.requires_grad] or list(model.parameters())
    digest = hashlib.sha256()
    for weight in weights:
        first = shards.local(weight).flatten()[:_VALUES_A_TENSOR]
        digest.update(first.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]


def starting_weights(model: nn.Module, folder: Path | None) -> tuple[str, bool]:
    """Their digest from when `model` first met `folder`, and whether it still has them.

    A notebook that goes on after an interruption hands over the half-trained model.
    """
    now = weights_digest(model)
    then = _first_seen.setdefault(model, {}).setdefault(folder.resolve(), now) if folder else now
    return then, then == now


def may_be_random(model: nn.Module) -> bool:
    """Whether the same program may build other weights each time, which a checkpoint replaces.

    Only `from_pretrained` leaves a model both named and in evaluation mode.
    """
    loaded = bool(getattr(model, "name_or_path", "")) and not model.training
    return not loaded and all(parameter.requires_grad for parameter in model.parameters())
