"""Llama's norm and feed-forward block, keeping less for the backward pass than autograd would.

They serve fp32 on a CPU, where compiling the layers to the same end takes minutes.
Shapes are named by suffix: T tokens, W the model's width, F the feed-forward width.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from ...models.layers import Forwards

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")  # these have the same code


def lean_forwards(model: nn.Module) -> Forwards:
    """Stand-ins for the `forward` of the modules that have one."""
    forwards: Forwards = {}
    for module in model.modules():
        if "forward" in vars(module):  # another library has put its own there
            continue
        if _is_plain_norm(module):
            forwards[module] = partial(_normalize, module)
        elif _is_plain_feed_forward(module):
            forwards[module] = partial(_feed_forward, module)
    return forwards


def _is_plain_norm(module: Any) -> bool:
    return _is_known(module, "RMSNorm") and module.weight.dtype == torch.float32


def _is_plain_feed_forward(module: Any) -> bool:
    return _is_known(module, "MLP") and "SiLU" in type(module.act_fn).__name__


def _is_known(module: nn.Module, part: str) -> bool:
    kind = type(module)
    named = any(kind.__name__ == family + part for family in _FAMILIES)
    return named and kind.__module__.startswith("transformers.models.")


def _normalize(norm: Any, x: Tensor) -> Tensor:
    output_TW: Any = _Norm.apply(x.flatten(0, -2), norm.weight, norm.variance_epsilon)
    return output_TW.view(x.shape)


def _feed_forward(block: Any, x: Tensor) -> Tensor:
    x_TW = x.flatten(0, -2)
    gate_TF, up_TF, down = block.gate_proj(x_TW), block.up_proj(x_TW), block.down_proj
    if type(down) is nn.Linear and down.bias is None and down.weight.requires_grad:
        output_TW: Any = _GatedProjection.apply(gate_TF, up_TF, down.weight)
    else:  # frozen, or with an adapter or a bias
        output_TW = down(_Gate.apply(gate_TF, up_TF))
    return output_TW.view(x.shape)


class _Norm(torch.autograd.Function):
    """Keeps the input, and not its normalized copy."""

    @staticmethod
    def forward(ctx: Any, x_TW: Tensor, weight_W: Tensor, epsilon: float) -> Tensor:
        scale_T1 = (x_TW.norm(dim=-1, keepdim=True).square() / len(weight_W) + epsilon).rsqrt()
        ctx.save_for_backward(x_TW, weight_W, scale_T1)
        return (x_TW * scale_T1).mul_(weight_W)

    @staticmethod
    def backward(ctx: Any, *d_output: Tensor) -> tuple[Tensor, Tensor, None]:
        x_TW, weight_W, scale_T1 = ctx.saved_tensors
        d_scaled_TW = d_output[0] * scale_T1
        d_weight_TW = d_scaled_TW * x_TW
        through_scale_T1 = (d_weight_TW @ weight_W)[:, None] * scale_T1.square() / -len(weight_W)
        return d_scaled_TW.mul_(weight_W).addcmul_(x_TW, through_scale_T1), d_weight_TW.sum(0), None


class _Gate(torch.autograd.Function):
    """Keeps the gate and what it gates, and not the activation."""

    @staticmethod
    def forward(ctx: Any, gate_TF: Tensor, up_TF: Tensor) -> Tensor:
        ctx.save_for_backward(gate_TF, up_TF)
        return silu(gate_TF).mul_(up_TF)

    @staticmethod
    def backward(ctx: Any, *d_output: Tensor) -> tuple[Tensor, Tensor]:
        gate_TF, up_TF = ctx.saved_tensors
        d_gate_TF = torch.ops.aten.silu_backward(d_output[0] * up_TF, gate_TF)
        return d_gate_TF, silu(gate_TF).mul_(d_output[0])


class _GatedProjection(torch.autograd.Function):
    """Keeps the gate and what it gates, and neither the activation nor their product."""

    @staticmethod
    def forward(ctx: Any, gate_TF: Tensor, up_TF: Tensor, down_WF: Tensor) -> Tensor:
        ctx.save_for_backward(gate_TF, up_TF, down_WF)
        return silu(gate_TF).mul_(up_TF) @ down_WF.T

    @staticmethod
    def backward(ctx: Any, *d_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gate_TF, up_TF, down_WF = ctx.saved_tensors
        active_TF = silu(gate_TF)
        d_down_WF = d_output[0].T @ (active_TF * up_TF)
        d_product_TF = d_output[0] @ down_WF
        d_up_TF = active_TF.mul_(d_product_TF)
        return torch.ops.aten.silu_backward(d_product_TF.mul_(up_TF), gate_TF), d_up_TF, d_down_WF
