"""A model that writes many answers at once, each in a row that is reused when its answer ends.

transformers' caches advance all rows together, so they cannot take a new prompt into one of them.
This one sits behind the packed path's attention, where it stands in for the kernel.
Shapes are named by suffix: R rows, T tokens, H heads, G queries a key, L positions, D a head.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ..data.store import Sample
from ..forward.attention import Options, PackedAttention, per_sample
from ..forward.packing import Boundaries, pack
from ..models.compiling import Compiled
from ..system.internals import map_nested, mark_dynamic

_GROWTH = 32  # positions that a cache gains at a time
_ALIGNMENT = 64  # attention kernels want a mask whose length is a multiple of a power of two


class Rows:
    """A pass costs only what its rows hold, unless it is `compiled`. Then it reads the whole
    cache, whose size is fixed by `count` and the `most_tokens` of a row."""

    def __init__(
        self, model: Any, count: int, most_tokens: int = 0, compiled: Compiled | None = None
    ) -> None:
        self.model, self.count, self.compiled = model, count, compiled
        self.fixed_length = None
        if compiled:  # a size of 1 would need a graph of its own
            self.count = max(2, count)
            self.fixed_length = -(-most_tokens // _ALIGNMENT) * _ALIGNMENT
        self.caches: list[Tensor] = []  # RHLD: each layer's keys, and then its values
        self._next = 0
        self._unshared = pack([_asking([0])], False).boundaries

    def read(
        self, prompts: Sequence[list[int]], rows: Sequence[list[int]]
    ) -> tuple[Tensor, PackedAttention]:
        """Put each prompt into its `rows`, computing it once. Gives the logits that follow each,
        and what the layers asked of attention."""
        device, samples = self.model.device, [_asking(prompt) for prompt in prompts]
        packed = map_nested(lambda tensor: tensor.to(device), pack(samples, share_prefix=True))
        starts = np.cumsum([0, *map(len, prompts)])
        places = [
            (row, position, start + position)
            for prompt, own, start in zip(prompts, rows, starts, strict=False)
            for row in own
            for position in range(len(prompt))
        ]
        self._make_room(longest := max(map(len, prompts)))
        keep = partial(self._keep_prompts, torch.tensor(places, device=device).T, longest)
        seen = PackedAttention(keep, packed.boundaries)  # kept here, it would make a cycle
        return self.logits(packed.ids, packed.positions, seen, packed.predictors), seen

    def write(self, tokens: list[int], positions: list[int]) -> Tensor:
        """Add a token to each of the first rows. Gives the logits that follow each."""
        idle = [0] * (self.count - len(tokens) if self.compiled else 0)
        inputs = torch.tensor([tokens + idle, positions + idle], device=self.model.device)
        if self.compiled:
            mark_dynamic(inputs, 1)
            return self.compiled(self, inputs, None)[: len(tokens)]
        self._make_room(length := max(positions) + 1)
        return _write(self, inputs, length)

    def move(self, sources: list[int], targets: list[int], length: int) -> None:
        source_R, target_R = torch.tensor([sources, targets], device=self.model.device)
        for cache_RHLD in self.caches:
            cache_RHLD[target_R, :, :length] = cache_RHLD[source_R, :, :length]

    def logits(
        self, ids: Tensor, positions: Tensor, attention: PackedAttention, kept: Tensor | int = 0
    ) -> Tensor:
        self._next = 0
        return self.model(
            input_ids=ids,
            position_ids=positions,
            use_cache=False,
            packed=attention,
            logits_to_keep=kept,
        ).logits[0]

    def _make_room(self, length: int) -> None:
        for place, cache_RHLD in enumerate(self.caches):
            if (lacking := length - cache_RHLD.shape[2]) > 0:
                self.caches[place] = pad(cache_RHLD, (0, 0, 0, lacking + max(_GROWTH, length // 4)))

    def _keep_prompts(
        self,
        places: Tensor,
        longest: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bounds: Boundaries,
        options: Options,
    ) -> Tensor:
        rows, positions, sources = places
        for x_THD in (k, v):
            if self._next == len(self.caches):
                _, heads, width = x_THD.shape
                length = self.fixed_length or longest + _GROWTH
                self.caches.append(x_THD.new_zeros(self.count, heads, length, width))
                if self.compiled:
                    mark_dynamic(self.caches[-1], 0, 2)
            self.caches[self._next][rows, :, positions] = x_THD[sources]
            self._next += 1
        return per_sample(q, k, v, bounds, options)

    def _attend(
        self,
        positions_R: Tensor,
        ages_RL: Tensor,
        whole: bool,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        _bounds: Boundaries,
        options: Options,
    ) -> Tensor:
        count, length = ages_RL.shape
        rows, seen = torch.arange(count, device=q.device), []
        for x_RHD in (k, v):
            cache_RHLD = self.caches[self._next]
            cache_RHLD[rows, :, positions_R] = x_RHD
            seen.append(cache_RHLD if whole else cache_RHLD[:count, :, :length])
            self._next += 1
        k_RHLD, v_RHLD = seen
        visible = ((ages_RL >= 0) & (ages_RL < (options.window or length)))[:, None, None]
        # The queries that share a key pass for a short sequence, so no key is ever repeated.
        q_RHGD = q.unflatten(1, (k.shape[1], -1))
        if cap := options.softcap:
            scores = torch.tanh(q_RHGD @ k_RHLD.mT * (options.scale / cap)) * cap
            weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32)
            return (weights.to(v.dtype) @ v_RHLD).flatten(1, 2)
        output = scaled_dot_product_attention(q_RHGD, k_RHLD, v_RHLD, visible, scale=options.scale)
        return output.flatten(1, 2)


def compile_writing() -> Compiled:
    """One graph for the whole model, in which only the cache's rows and length may vary."""
    return Compiled(_write, dynamic=False)


def _write(rows: Rows, inputs: Tensor, length: int | None) -> Tensor:
    """With no `length`, it reads the whole cache."""
    tokens_R, positions_R = inputs
    slots_L = torch.arange(length or rows.caches[0].shape[2], device=inputs.device)
    attend = partial(rows._attend, positions_R, positions_R[:, None] - slots_L, length is None)
    return rows.logits(tokens_R[None], positions_R[None], PackedAttention(attend, rows._unshared))


def _asking(prompt: list[int]) -> Sample:
    """A sample whose one target is whatever follows the prompt."""
    return Sample(np.array([*prompt, 0]), np.arange(len(prompt) + 1) == len(prompt))
