"""Attention of one new token a sequence, over the keys and values in its block table.

Shapes are named by suffix: B sequences, H heads of keys, Q heads of queries, G queries a key,
L visible tokens, D the width of a head.
"""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from ..forward.attention import Options
from .kv_cache import KVLayer, KVLayout

_FLASH_MAX_WIDTH = 256


class BlockTables:
    """Where each sequence lies in the cache, for one decode step. What a kernel derives from this
    is kept for the other layers."""

    def __init__(self, blocks: Tensor, lengths_B: Tensor, block_size: int, max_length: int) -> None:
        """The tensors are int32. No length exceeds `max_length`, which is known on the host."""
        self.blocks, self.lengths_B = blocks, lengths_B
        self.block_size, self.max_length = block_size, max_length
        self._visible: dict[int, tuple[Tensor, Tensor]] = {}
        self._patterns: dict[tuple[int, ...], Tensor] = {}

    def slots(self, positions_BL: Tensor) -> Tensor:
        blocks_BL = self.blocks.gather(1, positions_BL // self.block_size)
        return blocks_BL.long() * self.block_size + positions_BL % self.block_size

    def span(self, window: int | None) -> int:
        return min(window or self.max_length, self.max_length)

    @cached_property
    def query_offsets(self) -> Tensor:
        return torch.arange(len(self.blocks) + 1, dtype=torch.int32, device=self.blocks.device)

    def visible(self, window: int | None) -> tuple[Tensor, Tensor]:
        """The slots in each sequence's window, and a mask that is false for padding. Padding
        repeats the last slot, as one that was never written may hold NaN."""
        if (span := self.span(window)) not in self._visible:
            ends_B1 = self.lengths_B[:, None].long()
            positions_BL = (ends_B1 - span).clamp(min=0) + torch.arange(span, device=ends_B1.device)
            slots_BL = self.slots(positions_BL.minimum(ends_B1 - 1))
            self._visible[span] = slots_BL, (positions_BL < ends_B1)[:, None, None]
        return self._visible[span]

    def pattern(self, window: int | None, keys: Tensor, groups: int) -> Tensor:
        """A sparse matrix that pairs each query head with the key heads that it sees. Its values
        are the additive mask. Its columns are unsorted, which a sampled product does not mind."""
        heads, span = keys.shape[2], self.span(window)
        if (name := (span, heads, groups)) not in self._patterns:
            slots_BL, visible = self.visible(window)
            shape = len(slots_BL), heads, groups, span
            columns_BH1L = slots_BL[:, None, None] * heads + torch.arange(heads)[:, None, None]
            rows = len(slots_BL) * heads * groups
            with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
                self._patterns[name] = torch.sparse_csr_tensor(
                    torch.arange(0, rows * span + 1, span, dtype=torch.int32),
                    columns_BH1L.int().expand(shape).flatten(),
                    torch.where(visible, 0.0, -torch.inf).expand(shape).flatten(),
                    size=(rows, keys.shape[:3].numel()),
                    check_invariants=False,
                )
        return self._patterns[name]


PagedKernel = Callable[[Tensor, KVLayer, BlockTables, Options], Tensor]


def flash(q_BQD: Tensor, layer: KVLayer, tables: BlockTables, options: Options) -> Tensor:
    """Reads the cache in place, up to each sequence's own length."""
    span = tables.span(options.window)
    output: Any = varlen_attn(
        *(q_BQD.contiguous(), layer.keys, layer.values),
        # Offsets of the keys are required, though the block table and the lengths replace them.
        *(tables.query_offsets, tables.query_offsets, 1, tables.max_length),
        scale=options.scale,
        # The last token needs no causal mask. Without one, a key is read once for all its queries.
        window_size=(span - 1, 0) if span < tables.max_length else (-1, -1),
        enable_gqa=True,
        seqused_k=tables.lengths_B,
        block_table=tables.blocks,
    )
    return output


def sparse(q_BQD: Tensor, layer: KVLayer, tables: BlockTables, options: Options) -> Tensor:
    """Reads the cache in place, by two sparse products. On a CPU, gathering would cost as much
    again as attending."""
    (count, queries, width), span = q_BQD.shape, tables.span(options.window)
    pattern = tables.pattern(options.window, layer.keys, queries // layer.keys.shape[2])
    q, keys = q_BQD.reshape(-1, width), layer.keys.view(-1, width).T
    if cap := options.softcap:
        scores = torch.sparse.sampled_addmm(pattern, q, keys, alpha=options.scale / cap)
        scores = scores.values().tanh() * cap + pattern.values()
    else:
        scores = torch.sparse.sampled_addmm(pattern, q, keys, alpha=options.scale).values()
    weights = scores.view(-1, span).softmax(-1).view(-1)
    columns, offsets = pattern.col_indices(), pattern.crow_indices()
    output = embedding_bag(
        *(columns, layer.values.flatten(0, 2), offsets),
        mode="sum",
        per_sample_weights=weights,
        include_last_offset=True,
    )
    return output.view(count, queries, -1)


def gathered(q_BQD: Tensor, layer: KVLayer, tables: BlockTables, options: Options) -> Tensor:
    """Copies the visible tokens out of the cache. It serves any device, dtype and soft-cap."""
    slots_BL, visible = tables.visible(options.window)
    k_BHLD, v_BHLD = (
        x.flatten(0, 1).index_select(0, slots_BL.flatten()).unflatten(0, slots_BL.shape)
        .transpose(1, 2)
        for x in layer
    )  # fmt: skip
    # The queries that share a key pass for a short sequence, so no key is ever repeated.
    q_BHGD = q_BQD.unflatten(1, (k_BHLD.shape[1], -1))
    if cap := options.softcap:
        scores = torch.tanh(q_BHGD @ k_BHLD.mT * (options.scale / cap)) * cap
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32)
        output = weights.to(v_BHLD.dtype) @ v_BHLD
    else:
        output = scaled_dot_product_attention(q_BHGD, k_BHLD, v_BHLD, visible, scale=options.scale)
    return output.flatten(1, 2)


def kernels_for(device: torch.device, layout: KVLayout, softcap: bool) -> dict[str, PagedKernel]:
    """The kernels that support this model here, best first."""
    kernels: dict[str, PagedKernel] = {}
    if device.type == "cpu" and layout.dtype == torch.float32:
        kernels["sparse attention"] = sparse
    ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    widths_fit = all(
        key == value and key[1] <= _FLASH_MAX_WIDTH and key[1] % 8 == 0
        for key, value in layout.shapes
    )
    if ampere and layout.dtype.itemsize == 2 and widths_fit and not softcap:
        kernels["paged flash attention"] = flash
    return kernels | {"gathered attention": gathered}
