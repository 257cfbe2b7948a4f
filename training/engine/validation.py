"""The loss on held-out data, in memory that does not grow with the data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..data.store import TokenStore
from ..display.progress import Progress
from ..distributed.world import World
from .cutting import Limits
from .examples import Examples, examples_of
from .language import LanguageModelWithLoss
from .loader import Loader
from .model_with_loss import ModelWithLoss
from .path_choice import choose_path
from .precision import Precision
from .stepper import Means, Tally, forward_only, surveyed

_EXAMPLES_AT_ONCE = 256


class HeldOut(NamedTuple):
    nats: float
    tokens: int
    bytes: int

    @property
    def loss(self) -> float:
        return self.nats / self.tokens if self.tokens else float("nan")


def held_out_losses(
    model: Any,
    store: TokenStore,
    max_tokens: int | None = None,
    token_bytes: np.ndarray | None = None,
    parts: int = 1,
) -> list[HeldOut]:
    """The summed loss on the supervised tokens of `store`, and the bytes that those spell, for
    each of so many `parts` of its examples."""
    examples = examples_of(store)
    indices = subset(examples, max_tokens)
    if not len(indices):
        return []
    precision, world = Precision.choose("auto", model.device), World(model.device)
    module = LanguageModelWithLoss(model).train(model.training)
    choose_path(module, [examples.get(int(n)) for n in indices[:2]], precision, gradients=False)
    limits, found = Limits(tokens=1024 if model.device.type == "cpu" else 8192), []
    with Progress("Held-out loss", int(examples.sizes[indices].sum()), "tokens") as progress:
        for part in np.array_split(indices, min(parts, len(indices))):
            means = mean_loss(module, examples, part, limits, precision, world, progress.advance)
            spelled = 0
            if token_bytes is not None:
                samples = (s for n in part for s in module.objective.sequences(examples.get(n)))
                spelled = sum(int(token_bytes[s.ids[1:][s.mask[1:]]].sum()) for s in samples)
            found.append(HeldOut(means.loss * means.weight, int(means.weight), spelled))
    return found


def subset(examples: Examples, max_tokens: int | None) -> np.ndarray:
    """The same examples every time, drawn from all over the data, and at least one."""
    if max_tokens is None or examples.sizes.sum() <= max_tokens:
        return np.arange(len(examples))
    drawn = np.random.RandomState(0).permutation(len(examples))
    count = np.searchsorted(np.cumsum(examples.sizes[drawn]), max_tokens, side="right")
    return np.sort(drawn[: max(1, int(count))])


def mean_loss(
    module: ModelWithLoss,
    examples: Examples,
    indices: np.ndarray,
    limits: Limits,
    precision: Precision,
    world: World,
    advance: Callable[[int], None] = lambda tokens: None,
) -> Means:
    was_training = module.training
    loader = Loader(examples, module.eval().collate, world, divide=module.divide)
    tally = Tally(world)
    with module.weights_cast(precision.dtype):
        for start in range(0, len(indices), _EXAMPLES_AT_ONCE):
            step = loader.prepare(indices[start:][:_EXAMPLES_AT_ONCE], limits)
            micros = surveyed(module, step.micro_batches, precision, world)
            # What they share makes micro-batches smaller than their examples.
            done = np.linspace(0, step.tokens // world.size, len(micros) + 1, dtype=int)
            losses = forward_only(module, micros, precision)
            for micro, loss, tokens in zip(micros, losses, np.diff(done).tolist(), strict=True):
                tally.add(loss, micro)
                advance(tokens)
    module.train(was_training)
    return tally.read()[0]
