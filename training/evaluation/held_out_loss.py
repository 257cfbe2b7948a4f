"""A finished model's loss on held-out data."""

from typing import Any, NamedTuple

import numpy as np

from ..batching.examples import Examples, examples_of, subset
from ..data.store import TokenStore
from ..display.progress import Progress
from ..loop.forward_only import ForwardOnly


class HeldOutLoss(NamedTuple):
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
) -> list[HeldOutLoss]:
    """The summed loss on the targets of `store`, and the bytes that those encode, for each of so
    many `parts` of its examples."""
    examples = examples_of(store)
    indices = subset(examples, max_tokens)
    if not len(indices):
        return []
    forward, found = ForwardOnly.of(model, examples.first_samples()), []
    with Progress("Held-out loss", int(examples.sizes[indices].sum()), "tokens") as progress:
        for part in _split(examples, indices, parts):
            mean, size = forward.mean_loss(examples, part, progress.advance), 0
            if token_bytes is not None:
                samples = (sample for index in part for sample in examples.samples(index))
                size = sum(int(token_bytes[s.at_targets(s.ids)].sum()) for s in samples)
            found.append(HeldOutLoss(mean.loss * mean.weight, int(mean.weight), size))
    return found


def _split(examples: Examples, indices: np.ndarray, parts: int) -> list[np.ndarray]:
    """The questions on an image stay together, since an interval takes the parts as independent."""
    if examples.by_image is None:
        return np.array_split(indices, min(parts, len(indices)))
    images, cluster = np.unique(examples.by_image.of_example[indices], return_inverse=True)
    return [indices[cluster % parts == part] for part in range(min(parts, len(images)))]
