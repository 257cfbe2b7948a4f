"""Causal attention on a CPU as plain matrix products, for one block of queries at a time.

PyTorch's fused kernel calls MKL whatever `products` has chosen, and computes much of the masked
half. Shapes are named by suffix: T tokens, H query heads, G key heads, D the width of a head,
Q a block's queries for one key head, K the keys that they see.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...system.internals import softmax_backward_

BLOCK = 128  # smaller blocks waste less on the masked half, and make slower products


def attend(q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor, scale: float) -> Tensor:
    """For one sample, whose queries are its last tokens."""
    k_GTD, v_GTD = (x.transpose(0, 1).contiguous() for x in (k_TGD * scale, v_TGD))
    output_THD: Any = _Blockwise.apply(q_THD, k_GTD, v_GTD)
    return output_THD


class _Blockwise(torch.autograd.Function):
    """Works the weights out again in the backward pass, as they grow with the length squared."""

    @staticmethod
    def forward(ctx: Any, q_THD: Tensor, k_GTD: Tensor, v_GTD: Tensor) -> Tensor:
        ctx.save_for_backward(q_THD, k_GTD, v_GTD)
        output_THD = q_THD.new_empty(*q_THD.shape[:2], v_GTD.shape[-1])
        for rows, _, k_GKD, weights_GQK in _blocks(q_THD, k_GTD):
            _put(output_THD[rows], weights_GQK @ v_GTD[:, : k_GKD.shape[1]])
        return output_THD

    @staticmethod
    def backward(ctx: Any, *d_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q_THD, k_GTD, v_GTD = ctx.saved_tensors
        d_q, d_k, d_v = q_THD.new_empty(q_THD.shape), *map(torch.zeros_like, (k_GTD, v_GTD))
        for rows, q_GQD, k_GKD, weights_GQK in _blocks(q_THD, k_GTD):
            d_output_GQD, seen = _grouped(d_output[0][rows], len(k_GTD)), k_GKD.shape[1]
            d_v[:, :seen] += weights_GQK.mT @ d_output_GQD
            d_scores_GQK = d_output_GQD @ v_GTD[:, :seen].contiguous().mT
            softmax_backward_(d_scores_GQK, weights_GQK)
            _put(d_q[rows], d_scores_GQK @ k_GKD)
            d_k[:, :seen] += d_scores_GQK.mT @ q_GQD
        return d_q, d_k, d_v


def _blocks(q_THD: Tensor, k_GTD: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each block's rows, queries, visible keys and attention weights."""
    (length, heads, _), groups = q_THD.shape, len(k_GTD)
    future = q_THD.new_full((BLOCK, BLOCK), -torch.inf).triu(1)[:, None]
    for start in range(0, length, BLOCK):
        size = min(BLOCK, length - start)
        rows, seen = slice(start, start + size), k_GTD.shape[1] - length + start + size
        q_GQD, k_GKD = _grouped(q_THD[rows], groups), k_GTD[:, :seen].contiguous()
        scores_GQK = q_GQD @ k_GKD.mT
        scores_GQK.view(groups, size, heads // groups, -1)[..., -size:] += future[:size, :, :size]
        yield rows, q_GQD, k_GKD, torch.softmax(scores_GQK, -1, out=scores_GQK)


def _grouped(x_THD: Tensor, groups: int) -> Tensor:
    """The query heads that share a key head become rows of one matrix."""
    return x_THD.unflatten(1, (groups, -1)).transpose(0, 1).flatten(1, 2).contiguous()


def _put(x_THD: Tensor, x_GQD: Tensor) -> None:
    """The way back from `_grouped`."""
    ungrouped = x_GQD.unflatten(1, (len(x_THD), -1)).transpose(0, 1)
    x_THD.unflatten(1, (len(x_GQD), -1)).copy_(ungrouped)
