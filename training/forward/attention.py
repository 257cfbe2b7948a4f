"""Causal attention that stays inside each sample of a packed row.

A sample may have fewer queries than keys. They are then its last tokens, as flash attention has it.
Shapes are named by suffix: T tokens, H heads, D the width of a head.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from inspect import signature
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import varlen
from torch.nn.functional import dropout, pad, scaled_dot_product_attention
from transformers import AttentionInterface

from .cpu import blockwise
from .cpu.products import prefers_onednn
from .packing import Boundaries

IMPLEMENTATION = "fournee_packed"
# torch 2.11's does not.
_VARLEN_TAKES_GROUPS = "enable_gqa" in signature(varlen.varlen_attn).parameters


class Options(NamedTuple):
    """What a layer asks of attention."""

    scale: float
    window: int | None
    softcap: float | None
    dropout: float


Kernel = Callable[[Tensor, Tensor, Tensor, Boundaries, Options], Tensor]


def torch_varlen(q: Tensor, k: Tensor, v: Tensor, bounds: Boundaries, options: Options) -> Tensor:
    if options.softcap or options.dropout:
        raise NotImplementedError("the kernel has no dropout and no soft-cap")
    repeats = q.shape[1] // k.shape[1]
    if repeats > 1 and not _VARLEN_TAKES_GROUPS:
        k, v = (x.repeat_interleave(repeats, dim=1) for x in (k, v))
    grouped: dict[str, Any] = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
    # The kernel lays its results out as its inputs are, and a compiler takes them to be contiguous.
    output: Any = varlen.varlen_attn(
        *(q.contiguous(), k.contiguous(), v.contiguous()),
        *(bounds.offsets, bounds.key_offsets, bounds.longest, bounds.longest),
        scale=options.scale,
        window_size=(options.window - 1 if options.window else -1, 0),
        **grouped,
    )
    return output


def flash_varlen(q: Tensor, k: Tensor, v: Tensor, bounds: Boundaries, options: Options) -> Tensor:
    import flash_attn  # pyright: ignore[reportMissingImports]

    return flash_attn.flash_attn_varlen_func(
        *(q, k, v, bounds.offsets, bounds.key_offsets, bounds.longest, bounds.longest),
        dropout_p=options.dropout,
        softmax_scale=options.scale,
        causal=True,
        window_size=(options.window - 1, 0) if options.window else (-1, -1),
        softcap=options.softcap or 0.0,
    )


def in_blocks(q: Tensor, k: Tensor, v: Tensor, bounds: Boundaries, options: Options) -> Tensor:
    longest = bounds.longest
    plain = not (options.softcap or options.dropout) and (options.window or longest) >= longest
    if not plain or longest <= blockwise.BLOCK:
        return per_sample(q, k, v, bounds, options)
    samples = _by_sample(q, k, v, bounds.starts)
    return torch.cat([blockwise.attend(q, k, v, options.scale) for q, k, v in samples])


def per_sample(q: Tensor, k: Tensor, v: Tensor, bounds: Boundaries, options: Options) -> Tensor:
    """The lengths change with every batch, so a compiler sees only an operator that loops over
    them. Its backward pass attends again, which could not repeat dropout."""
    starts = torch.from_numpy(bounds.starts) if torch.compiler.is_compiling() else None
    if starts is None or options.dropout:
        return _each_sample(q, k, v, bounds.starts, options)
    return _attention(q, k, v, starts, options.scale, options.window, options.softcap)


@torch.library.custom_op("fournee::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
) -> Tensor:
    return _each_sample(q, k, v, starts, Options(scale, window, cap, 0.0)).contiguous()


@torch.library.custom_op("fournee::attention_backward", mutates_args=())
def _attention_backward(
    d_output: Tensor,
    qkv: list[Tensor],
    starts: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
) -> list[Tensor]:
    attend = partial(_each_sample, starts=starts.numpy(), options=Options(scale, window, cap, 0.0))
    return [gradient.contiguous() for gradient in torch.func.vjp(attend, *qkv)[1](d_output)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _back(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
    *qkv, starts = ctx.saved_tensors
    return *_attention_backward(d_output, qkv, starts, *ctx.options), None, None, None, None


_attention.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[-1]))
_attention_backward.register_fake(lambda _, qkv, *__: [x.new_empty(x.shape) for x in qkv])
_attention.register_autograd(_back, setup_context=_keep)


@cast(Callable[[Any], Callable[..., Tensor]], torch.compiler.disable)
def _each_sample(q: Tensor, k: Tensor, v: Tensor, starts: Any, options: Options) -> Tensor:
    lengths = np.diff(starts.tolist())
    if (lengths == lengths[0, 0]).all():  # pretraining blocks: one batched call serves them all
        groups = [[x.unflatten(0, (lengths.shape[1], -1)) for x in (q, k, v)]]
    else:
        groups = [[x[None] for x in sample] for sample in _by_sample(q, k, v, starts)]
    outputs = [
        _causal(*(x_BTHD.transpose(1, 2) for x_BTHD in group), options=options)
        .transpose(1, 2)
        .flatten(0, 1)
        for group in groups
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _by_sample(q: Tensor, k: Tensor, v: Tensor, starts: Any) -> Iterator[tuple[Tensor, ...]]:
    queries, keys = np.diff(starts.tolist()).tolist()
    return zip(q.split(queries), k.split(keys), v.split(keys), strict=True)


def _causal(q_BHTD: Tensor, k_BHTD: Tensor, v_BHTD: Tensor, *, options: Options) -> Tensor:
    queries, keys, visible = q_BHTD.shape[2], k_BHTD.shape[2], None
    window, past = min(options.window or keys, keys), keys - queries
    plain = window == keys and not options.softcap
    if plain and 0 < past < queries:  # a few idle queries cost less than a mask
        return _causal(pad(q_BHTD, (0, 0, past, 0)), k_BHTD, v_BHTD, options=options)[:, :, past:]
    if past or not plain:
        visible = q_BHTD.new_ones(queries, keys, dtype=torch.bool).tril(past)
        visible = visible.triu(past + 1 - window)
    repeats = q_BHTD.shape[1] // k_BHTD.shape[1]
    # On a GPU only the flash kernel takes grouped heads, and this is the path that lacks it.
    if repeats > 1 and (options.softcap or q_BHTD.is_cuda):
        k_BHTD, v_BHTD = (x.repeat_interleave(repeats, dim=1) for x in (k_BHTD, v_BHTD))
    if visible is None or not options.softcap:
        return scaled_dot_product_attention(
            *(q_BHTD, k_BHTD, v_BHTD, visible, options.dropout),
            is_causal=visible is None,
            scale=options.scale,
            enable_gqa=q_BHTD.shape[1] != k_BHTD.shape[1],
        )
    scores = torch.tanh(q_BHTD @ k_BHTD.mT * (options.scale / options.softcap)) * options.softcap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32)
    return dropout(weights.to(v_BHTD.dtype), options.dropout) @ v_BHTD


def kernels_for(
    device: torch.device, dtype: torch.dtype, compiled: bool = False
) -> dict[str, Kernel]:
    """The kernels worth trying, best first."""
    kernels: dict[str, Kernel] = {}
    ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if ampere and dtype != torch.float32:
        kernels["PyTorch variable-length flash attention"] = torch_varlen
        if find_spec("flash_attn"):
            kernels["FlashAttention"] = flash_varlen
    if device.type == "cpu" and dtype == torch.float32 and not compiled and prefers_onednn():
        kernels["blockwise matrix products"] = in_blocks
    return kernels | {"per-sample SDPA": per_sample}


@dataclass
class PackedAttention:
    """Travels through the model as a keyword argument, and notes what each layer asked for."""

    kernel: Kernel
    bounds: Boundaries
    calls: list[Options] = field(default_factory=list)
    unknown: set[str] = field(default_factory=set)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed: PackedAttention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    options = Options(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, dropout)
    if not torch.compiler.is_compiling():  # notes would make each layer's graph a different one
        packed.calls.append(options)
        others |= {"attention_mask": attention_mask, "position_ids": None}
        packed.unknown |= {name for name, given in others.items() if isinstance(given, Tensor)}

    q_THD, k_THD, v_THD = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if (spread := packed.bounds.spread) is not None:
        # In fp32, as the backward pass adds up a gradient from every sample that shares a token.
        k_THD, v_THD = (x.float().index_select(0, spread) for x in (k_THD, v_THD))
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    q_THD, k_THD, v_THD = (x.to(value.dtype) for x in (q_THD, k_THD, v_THD))
    return packed.kernel(q_THD, k_THD, v_THD, packed.bounds, options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
