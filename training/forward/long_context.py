"""Recomputation for samples that activation checkpointing alone does not fit.

A checkpointed layer still holds all of its own activations during its backward pass, and every
layer's input until then. Tiles bound the first, and offloading moves the second to the host.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ..models.layers import Forwards, swapped

MIN_LONG_TOKENS = 4096  # a run of shorter samples is spared the trial of these paths
_FEED_FORWARD_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn")
# torch rounds each pinned allocation up to a power of two. Blocks of one size waste nothing, and
# serve samples of any length again.
_PINNED_BLOCK_BYTES = 2**25


def tokenwise_blocks(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """The feed-forward blocks and norms. The trial checks that they treat each token alone."""
    return [
        block
        for layer in layers
        for name, block in layer.named_children()
        if name in _FEED_FORWARD_NAMES or type(block).__name__.endswith("Norm")
    ]


def tiled_layers(
    layers: Sequence[nn.Module], blocks: Sequence[nn.Module], tile_tokens: int, offload: bool
) -> AbstractContextManager[None]:
    """Checkpoints each of `layers`, uncompiled, and runs `blocks` in tiles."""
    forwards: Forwards = {block: partial(_in_tiles, block.forward, tile_tokens) for block in blocks}
    forwards |= {layer: partial(_checkpointed, layer.forward, offload) for layer in layers}
    return swapped(forwards)


def _in_tiles(forward: Callable[..., Tensor], size: int, hidden: Tensor) -> Tensor:
    tiles = hidden.split(size, dim=-2)
    if len(tiles) == 1:
        return forward(hidden)
    # A block may view its input, which a tile of several padded rows would not allow.
    outputs: list[Any] = [
        checkpoint(lambda own: forward(own.contiguous()), tile, use_reentrant=False)
        for tile in tiles
    ]
    return torch.cat(outputs, dim=-2)


def _checkpointed(forward: Callable[..., Any], offload: bool, *args: Any, **kwargs: Any) -> Any:
    """Only the hidden states are saved. The other arguments are the same for every layer."""
    hidden, others = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), ())

    def layer(hidden: Tensor) -> Any:
        return forward(hidden, *others, **kwargs)

    if not offload:
        return checkpoint(layer, hidden, use_reentrant=False)
    with saved_tensors_hooks(_OnHost.of, _OnHost.restored):
        return checkpoint(layer, hidden, use_reentrant=False)


class _OnHost(NamedTuple):
    """A tensor in pinned memory. Both copies are ordered on the compute stream, with no wait."""

    blocks: list[Tensor]
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_OnHost":
        blocks = [
            torch.empty_like(block, device="cpu", pin_memory=tensor.is_cuda).copy_(block, True)
            for block in _blocks(tensor.detach().contiguous())
        ]
        return cls(blocks, tensor.shape, tensor.dtype, tensor.device)

    def restored(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for block, saved in zip(_blocks(tensor), self.blocks, strict=True):
            block.copy_(saved, non_blocking=True)
        return tensor


def _blocks(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.view(-1).split(_PINNED_BLOCK_BYTES // tensor.itemsize)
