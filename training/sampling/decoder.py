"""The model's two passes over the KV cache: prefill reads prompts, and decode adds tokens.

The cache sits behind the packed path's attention, where it stands in for the kernel.
Shapes are named by suffix: B sequences, T tokens, S decode steps, V the vocabulary.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..forward.attention import (
    IMPLEMENTATION,
    Kernel,
    Options,
    PackedAttention,
    per_sample,
    torch_varlen,
)
from ..forward.images import showing_images
from ..forward.packing import Boundaries, pack
from ..sample import Sample
from ..system.internals import map_nested, use_attention
from .cuda_graphs import CudaGraphs
from .kv_cache import NULL_BLOCK, KVCache, KVLayer, KVLayout, blocks_for
from .paged_attention import BlockTables, PagedKernel, flash
from .requests import Request, draw, extend

_STEPS_BETWEEN_READS = 8  # with CUDA graphs; an answer that ends idles for the rest of them
_MIN_SPAN = 256
_NO_TOKEN = -1


@dataclass(frozen=True)
class DecodePath:
    """How one model decodes on one device."""

    layout: KVLayout
    kernel: PagedKernel
    block_size: int
    cuda_graphs: bool = False


class BatchRow(NamedTuple):
    """A request that is being decoded."""

    request: Request
    blocks: list[int]


class Decoder:
    """Decode keeps its state on the device, so several steps run without the host.
    The host uploads that state anew before each run of steps, and reads their tokens after it."""

    def __init__(
        self,
        model: Any,
        path: DecodePath,
        requests: list[Request],
        temperature: float,
        batch_size: int,
        blocks: int,
    ) -> None:
        device, size = model.device, path.block_size
        self.model, self.kernel, self.temperature = model, path.kernel, temperature
        self.batch_size, self.cache = batch_size, KVCache(path.layout, blocks, size, device)
        self.graphs = CudaGraphs(device) if path.cuda_graphs else None
        self.steps = _STEPS_BETWEEN_READS if path.cuda_graphs else 1
        self.logits_BV: Tensor | None = None
        """Of the latest decode step."""

        width = blocks_for(max(request.max_length for request in requests), size)
        zeros = partial(torch.zeros, device=device)
        self._state = zeros(3, batch_size, dtype=torch.long)  # last token, position, tokens left
        self._tables = zeros(batch_size, width, dtype=torch.int32)
        self._draws_BS = zeros(batch_size, self.steps, dtype=torch.float32)
        self._results = zeros(self.steps, 2, batch_size, dtype=torch.float32)  # token, entropy
        self._step = zeros(1, dtype=torch.long)
        self._stops = torch.tensor(requests[0].stops, dtype=torch.long, device=device)
        self._unshared = pack([_asking([0])], share_prefix=False).boundaries

    def prefill(self, groups: list[list[BatchRow]]) -> None:
        """Compute and store each group's tokens once, and draw the next token of every row."""
        prompts = [group[0].request.prompt + group[0].request.ids for group in groups]
        size, start, sources, slots = self.cache.block_size, 0, [], []
        for prompt, group in zip(prompts, groups, strict=True):
            for number, row in enumerate(group):  # they share all blocks but the last, partial one
                positions = np.arange(len(prompt) // size * size if number else 0, len(prompt))
                sources.append(start + positions)
                slots.append(np.array(row.blocks)[positions // size] * size + positions % size)
            start += len(prompt)
        places = torch.from_numpy(np.array([np.concatenate(sources), np.concatenate(slots)]))
        (sources_T, slots_T), layers = places.to(self.model.device), iter(self.cache.layers)
        kernel = torch_varlen if self.kernel is flash else per_sample

        def attend(q: Tensor, k: Tensor, v: Tensor, bounds: Boundaries, options: Options) -> Tensor:
            next(layers).store(slots_T, k[sources_T], v[sources_T])
            return kernel(q, k, v, bounds, options)

        logits, _ = read_prompts(self.model, prompts, attend)
        logits_BV = logits[[n for n, group in enumerate(groups) for _ in group]]
        extend([row.request for group in groups for row in group], logits_BV, self.temperature)

    def decode(self, rows: list[BatchRow]) -> None:
        """Add up to `steps` tokens to each row, which must have the blocks for them."""
        requests = [row.request for row in rows]
        positions, left = [r.length - 1 for r in requests], [r.remaining for r in requests]
        steps = min(self.steps, max(left))
        longest = max(positions) + steps
        shape = self._bucket(len(rows), longest) if self.graphs else (len(rows), longest)
        self._upload(rows, positions, left)
        step = partial(self._decode_step, *shape)
        for _ in range(steps):
            self.logits_BV = self.graphs.run(shape, step) if self.graphs else step()
        for tokens, entropies in self._results.cpu()[:steps].tolist():
            for request, token, entropy in zip(requests, tokens, entropies, strict=False):
                if token != _NO_TOKEN and request.remaining:
                    request.ids.append(int(token))
                    request.entropy += entropy

    def close(self) -> None:
        """Free the device's memory now, though a traceback may still refer to this object."""
        if self.graphs:
            self.graphs.close()
        self.logits_BV = None
        self.cache.layers.clear()

    def _bucket(self, rows: int, longest: int) -> tuple[int, int]:
        """The shape of the graph that serves this batch. Reading the weights bounds a small batch,
        so its idle rows cost little. Flash attention's cost follows each row's own length."""
        size = 16 if rows <= 16 else max(64, _power_of_two(rows))
        capacity = self._tables.shape[1] * self.cache.block_size
        length = capacity if self.kernel is flash else max(_MIN_SPAN, _power_of_two(longest))
        return min(size, self.batch_size), min(length, capacity)

    def _upload(self, rows: list[BatchRow], positions: list[int], left: list[int]) -> None:
        """The rows after these are idle: they have no tokens left."""
        state = np.zeros(self._state.shape, np.int64)
        state[:, : len(rows)] = [row.request.ids[-1] for row in rows], positions, left
        tables = np.full(self._tables.shape, NULL_BLOCK, np.int32)
        draws_BS = np.zeros(self._draws_BS.shape, np.float32)
        for number, (request, blocks) in enumerate(rows):
            tables[number, : len(blocks)] = blocks
            drawn = len(request.ids)
            draws_BS[number, : left[number]] = request.draws[drawn : drawn + self.steps]
        # CUDA stages pageable memory before it returns, so the arrays may be freed at once.
        self._state.copy_(torch.from_numpy(state), non_blocking=True)
        self._tables.copy_(torch.from_numpy(tables), non_blocking=True)
        self._draws_BS.copy_(torch.from_numpy(draws_BS), non_blocking=True)
        self._step.zero_()

    def _decode_step(self, size: int, max_length: int) -> Tensor:
        """What a CUDA graph holds: it may depend on the host only through its arguments."""
        tokens_B, positions_B, left_B = self._state[:, :size]
        active_B = left_B > 0
        lengths_B = (positions_B * active_B + 1).int()
        tables = BlockTables(self._tables[:size], lengths_B, self.cache.block_size, max_length)
        slots_B = tables.slots(positions_B[:, None])[:, 0] * active_B  # idle rows: the null block
        attend = partial(self._attend, iter(self.cache.layers), tables, slots_B)
        attention = PackedAttention(attend, self._unshared)
        logits_BV = _logits(self.model, tokens_B[None], positions_B[None], attention)

        draws_B = self._draws_BS.index_select(1, self._step)[:size, 0]
        drawn_B, entropies_B = draw(logits_BV, draws_B, self.temperature)
        results = torch.stack([drawn_B.masked_fill(~active_B, _NO_TOKEN).float(), entropies_B])
        self._results[:, :, :size].index_copy_(0, self._step, results[None])
        left_B.sub_(1).masked_fill_((drawn_B[:, None] == self._stops).any(1), 0)
        positions_B.add_(left_B > 0)
        tokens_B.copy_(drawn_B)
        self._step.add_(1)
        return logits_BV

    def _attend(
        self,
        layers: Iterator[KVLayer],
        tables: BlockTables,
        slots_B: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        _bounds: Boundaries,
        options: Options,
    ) -> Tensor:
        layer = next(layers)
        layer.store(slots_B, k, v)
        return self.kernel(q, layer, tables, options)


def read_prompts(
    model: Any, prompts: Sequence[list[int]], kernel: Kernel
) -> tuple[Tensor, PackedAttention]:
    """The logits that follow each prompt, and what the layers asked of attention. A common prefix
    is computed once, and `kernel` gets the keys of all the whole prompts, end to end."""
    samples = [_asking(prompt) for prompt in prompts]
    packed = map_nested(lambda tensor: tensor.to(model.device), pack(samples, share_prefix=True))
    attention = PackedAttention(kernel, packed.boundaries)
    with showing_images(model, samples, packed):
        return _logits(model, packed.ids, packed.positions, attention, packed.predictors), attention


def _logits(
    model: Any, ids: Tensor, positions: Tensor, attention: PackedAttention, kept: Tensor | int = 0
) -> Tensor:
    with use_attention(model.config.get_text_config(), IMPLEMENTATION):
        return model(
            input_ids=ids,
            position_ids=positions,
            use_cache=False,
            packed=attention,
            logits_to_keep=kept,
        ).logits[0]


def _asking(prompt: list[int]) -> Sample:
    """A sample whose one target is whatever follows the prompt."""
    return Sample(np.array([*prompt, 0]), np.arange(len(prompt) + 1) == len(prompt))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
