"""Optimizer steps on bf16 weights and bf16 state, rounded stochastically.

At a fine-tuning rate most updates are under half a bf16 step, so rounding to nearest drops them.
Stochastic rounding keeps each in expectation. torchao's optimizers do the same, but they compile
once for each shape of weight, and draw from the global generator, which differs between replicas.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..distributed import shards

_CHUNK_ELEMENTS = 2**25  # that are held in fp32 at once
_ELEMENTWISE = (torch.optim.AdamW, torch.optim.SGD)  # these may step on any rows alone
_UPDATES = "rounded_updates"


class StochasticRounding(Optimizer):
    """Runs `inner` on an fp32 copy of one weight at a time, and rounds the results to bf16.

    The noise follows from the seed, the weight's index and its count of updates. So replicas stay
    equal, and a resumed run repeats it.
    """

    def __init__(self, inner: Optimizer, seed: int) -> None:
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.seed = inner, seed

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        weights = [(group, weight) for group in self.param_groups for weight in group["params"]]
        for index, (group, weight) in enumerate(weights):
            if weight.grad is None:
                continue
            before = dict(self.state[weight])
            updates = self.state[weight][_UPDATES] = before.pop(_UPDATES, 0) + 1
            seed = np.random.SeedSequence([self.seed, index, updates]).generate_state(1)[0]
            generator = torch.Generator(shards.local(weight).device).manual_seed(int(seed))
            for rows in self._chunks(weight):
                self._update(group, weight, before, rows, generator)
        self.inner.param_groups, self.inner.state = [], defaultdict(dict)

    def _chunks(self, weight: Tensor) -> list[slice | None]:
        """None is the whole weight, sharded as it is."""
        if not isinstance(self.inner, _ELEMENTWISE):
            return [None]
        own = torch.atleast_1d(shards.local(weight))
        size = max(1, _CHUNK_ELEMENTS // own.shape[1:].numel())
        return [slice(start, start + size) for start in range(0, max(1, len(own)), size)]

    def _update(
        self,
        group: dict[str, Any],
        weight: Any,
        before: dict[str, Any],
        rows: slice | None,
        generator: torch.Generator,
    ) -> None:
        def part(tensor: Tensor) -> Tensor:
            return tensor.detach() if rows is None else torch.atleast_1d(shards.local(tensor))[rows]

        def widened(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.dtype == torch.bfloat16:
                return part(value).float()
            return value if value.ndim else value.clone()  # each chunk advances the step count

        wide = part(weight).float()
        wide.grad = part(weight.grad).float()
        inner, state = self.inner, self.state[weight]
        inner.param_groups = [group | {"params": [wide]}]
        inner.state = defaultdict(dict, {wide: {key: widened(v) for key, v in before.items()}})
        inner.step()

        noise = rounding_noise(shards.local(wide), generator)
        round_into(shards.local(part(weight)), shards.local(wide), noise)
        for key, value in inner.state[wide].items():
            is_fp32 = isinstance(value, Tensor) and value.dtype == torch.float32
            if is_fp32 and value.shape == wide.shape:
                if key not in state:
                    state[key] = torch.zeros_like(weight)
                round_into(shards.local(part(state[key])), shards.local(value), noise)
            else:
                state[key] = value


def rounding_noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Uniform over the 16 bits that bf16 drops."""
    return torch.empty_like(like, dtype=torch.int32).random_(2**16, generator=generator)


def round_into(target: Tensor, values: Tensor, noise: Tensor) -> None:
    """Each fp32 value goes to one of its two bf16 neighbours, and is itself in expectation.
    `values` is overwritten."""
    values.view(torch.int32).add_(noise).bitwise_and_(-(2**16))
    target.copy_(values)
