"""Keys and values in blocks of a fixed number of tokens, which sequences take and share.

A sequence's block table lists its blocks in order. A slot is the place of one token:
`block * block_size + offset`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

NULL_BLOCK = 0  # pads block tables, and takes what the idle rows of a batch write


class KVLayout(NamedTuple):
    """What a model's attention layers store for one token."""

    shapes: tuple[tuple[torch.Size, torch.Size], ...]  # of each one's key and value: heads, width
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.dtype.itemsize * sum(key.numel() + value.numel() for key, value in self.shapes)


class KVLayer(NamedTuple):
    keys: Tensor  # [blocks, block_size, heads, width]
    values: Tensor

    def store(self, slots_T: Tensor, k_THD: Tensor, v_THD: Tensor) -> None:
        self.keys.flatten(0, 1).index_copy_(0, slots_T, k_THD)
        self.values.flatten(0, 1).index_copy_(0, slots_T, v_THD)


class KVCache:
    """The blocks of every layer, and how many sequences use each."""

    def __init__(
        self, layout: KVLayout, blocks: int, block_size: int, device: torch.device
    ) -> None:
        # Only flash attention loads slots that were never written. A CPU commits no memory to them.
        new = torch.zeros if device.type == "cuda" else torch.empty
        self.block_size = block_size
        self.layers = [
            KVLayer(
                *(new(1 + blocks, block_size, *s, dtype=layout.dtype, device=device) for s in pair)
            )
            for pair in layout.shapes
        ]
        self._free = list(range(blocks, NULL_BLOCK, -1))
        self._references = [0] * (1 + blocks)

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            self._references[block] += 1
        return list(blocks)

    def release(self, blocks: list[int]) -> None:
        for block in blocks:
            self._references[block] -= 1
            if not self._references[block]:
                self._free.append(block)


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
