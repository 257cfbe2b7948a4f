"""What decides a run's weights. A checkpoint of another origin is refused."""

import hashlib
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from safetensors import SafetensorError
from torch import nn

from ..distributed import shards
from ..errors import UserError
from ..models.trainable import Trainable
from ..records import Event
from ..settings.model import ModelSettings
from ..settings.train import EXTENDABLE
from .migrations import infer_trainable
from .state import STATE_FILE, RunState

WEIGHTS, TRAINED_WEIGHTS = "the starting weights", "the starting weights beside the frozen ones"
CODE, TEACHER = "the digest of your code", "the teacher's commit or digest"
FINGERPRINT, STEP_COUNT = "the run's fingerprint", "the step count"
CHOSEN_LR = "the learning rate that was chosen"

_CHANGED_BY_EXTENSION = EXTENDABLE | {
    "train.replay",  # it spells out the default
    *("train.after", "validation.tokens"),
    *(FINGERPRINT, STEP_COUNT, CHOSEN_LR),
}

_VALUES_PER_TENSOR = 4096


Facts = dict[str, Any]


class StartingWeights(NamedTuple):
    """Digests of the weights that a run started from."""

    base: str  # the frozen ones, or all if none is
    trained: str | None  # the trainable ones among frozen ones, except an adapter's random start
    whole: str
    unchanged: bool = True  # whether the model still has them

    def require_unchanged(self) -> None:
        if not self.unchanged:
            raise UserError(
                "The reference must be the model that the run started from, and this one has been "
                "trained since. Load it again."
            )


_first_seen: WeakKeyDictionary[nn.Module, dict[Path, StartingWeights]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Origin:
    facts: Facts
    may_differ: Container[str] = ()  # the weights that a program may build at random
    canonical: Callable[[Facts], Facts] = dict  # writes out the defaults of the settings among them
    trainable: Trainable | None = None

    def check(self, checkpoint: Path) -> list[Event]:
        """Refuse a checkpoint of another run. Returns what is odd about one that is accepted."""
        state = RunState.read(checkpoint / STATE_FILE)
        theirs, ours = self.canonical(state.origin), self.canonical(self.facts)
        # A digest that one side could not take is not compared.
        unknown = {key for key in (CODE, TEACHER) if None in (theirs.get(key), ours.get(key))}
        keys = (theirs.keys() | ours.keys()) - {WEIGHTS, TRAINED_WEIGHTS} - unknown
        if TEACHER in keys:
            keys.discard("teacher_revision")
        if (after := ours.get("train.after")) and after["run"] == theirs.get(FINGERPRINT):
            keys -= _CHANGED_BY_EXTENSION
        for key in sorted(keys):
            if theirs.get(key) != ours.get(key):
                was, became = (side.get(key, "its default") for side in (theirs, ours))
                raise UserError(
                    f"{checkpoint} belongs to another run: {key} was {was}, and is now {became}. "
                    "Put it back to resume from this checkpoint, or start a new run without it."
                )
        others = [
            key
            for key in (WEIGHTS, TRAINED_WEIGHTS)
            if theirs.get(key) and ours.get(key) and theirs[key] != ours[key]
        ]
        if not others:
            return []
        if any(key not in self.may_differ for key in others):
            raise UserError(
                f"{checkpoint} was trained from another base model than this one. Load that model "
                "to resume from it, or give this run a folder of its own."
            )
        message = (
            f"This run began with other weights than the model has. Those of {checkpoint} replace "
            "them. If this is meant as a new run, give it a folder of its own."
        )
        return [Event(step=state.step, kind="other_weights", message=message)]


def recorded_trainable(checkpoints: Sequence[Path], settings: ModelSettings) -> Trainable | None:
    """By the newest checkpoint that can be read. The resume reports those that are damaged."""
    for checkpoint in reversed(checkpoints):
        with suppress(OSError, SafetensorError, ValueError, KeyError):
            recorded = RunState.read(checkpoint / STATE_FILE).trainable
            return recorded or infer_trainable(checkpoint, settings)
    return None


def _digests(model: nn.Module) -> StartingWeights:
    named = dict(model.named_parameters())
    frozen = [weight for weight in named.values() if not weight.requires_grad]
    trained = [
        weight
        for name, weight in named.items()
        if weight.requires_grad and ("lora_B" in name or not hasattr(model, "peft_config"))
    ]
    whole = _digest(named.values())
    if not frozen:
        return StartingWeights(whole, None, whole)
    return StartingWeights(_digest(frozen), _digest(trained), whole)


def _digest(weights: Iterable[nn.Parameter]) -> str:
    """A digest of the first values of each weight, which leaves out the random rows of added
    tokens."""
    digest = hashlib.sha256()
    for weight in weights:
        first = shards.local(weight).flatten()[:_VALUES_PER_TENSOR]
        digest.update(first.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]


def starting_weights(model: nn.Module, folder: Path | None) -> StartingWeights:
    """The digests from when `model` was first trained in `folder`. A notebook that resumes after an
    interruption passes the half-trained model."""
    now = _digests(model)
    then = _first_seen.setdefault(model, {}).setdefault(folder.resolve(), now) if folder else now
    return then._replace(unchanged=then.whole == now.whole)


def random_weights(model: nn.Module) -> set[str]:
    """The weights that the same program may initialise differently each time, and that a checkpoint
    replaces."""
    is_named = bool(getattr(model, "name_or_path", ""))
    # `from_pretrained` leaves this attribute, and evaluation mode, which a program may end.
    is_loaded = is_named and (hasattr(model, "_weight_conversions") or not model.training)
    if is_loaded and hasattr(model, "generate"):  # any other may have been given a new head
        return set()
    if not all(parameter.requires_grad for parameter in model.parameters()):
        return {TRAINED_WEIGHTS}
    return set() if is_named and not model.training else {WEIGHTS}
