"""The output head and cross-entropy in one pass over chunks, so that logits never all exist.

torch's own `linear_cross_entropy` has no soft-cap and no logit scale.
Shapes are named by suffix: T targets, W the model's width, V the vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# Logits in one chunk. Each chunk makes one pass over the head's gradient, so small ones are slow.
_CHUNK_ELEMENTS = {"cpu": 2**25, "cuda": 2**28}


def _score(
    logits_TV: Tensor, targets_T: Tensor, scale: float, softcap: float | None, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """The summed loss, and its gradient with respect to the logits, whose memory it reuses."""
    dtype, slope = logits_TV.dtype, None
    logits_TV = logits_TV.float()
    if scale != 1:
        logits_TV.mul_(scale)
    if softcap:
        logits_TV.div_(softcap).tanh_()
        slope = logits_TV.square().neg_().add_(1) if with_gradient else None
        logits_TV.mul_(softcap)
    targets_T1 = targets_T[:, None]
    logits_TV.sub_(logits_TV.amax(-1, keepdim=True))
    chosen_T1 = logits_TV.gather(-1, targets_T1)
    total_T1 = logits_TV.exp_().sum(-1, keepdim=True)
    loss = (total_T1.log() - chosen_T1).sum()
    if not with_gradient:
        return loss, logits_TV
    gradient_TV = logits_TV.scatter_add_(-1, targets_T1, -total_T1).mul_(scale / total_T1)
    return loss, (gradient_TV if slope is None else gradient_TV.mul_(slope)).to(dtype)


@dataclass
class Head:
    """What a model does to its logits after the linear layer."""

    scale: float = 1.0
    softcap: float | None = None
    score: Callable[..., tuple[Tensor, Tensor]] = _score

    @classmethod
    def of(cls, config: Any) -> "Head":
        multiplier = getattr(config, "logit_scale", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        return cls(multiplier / divisor, getattr(config, "final_logit_softcapping", None))

    def compile(self) -> None:
        self.score = torch.compile(_score, dynamic=True)

    def summed_loss(self, linear: nn.Linear, hidden_TW: Tensor, targets_T: Tensor) -> Tensor:
        device = hidden_TW.device.type
        autocast = torch.is_autocast_enabled(device)
        hidden_TW = hidden_TW.to(
            torch.get_autocast_dtype(device) if autocast else linear.weight.dtype
        )
        with torch.autocast(device, enabled=False):
            loss: Any = _ChunkedLoss.apply(
                hidden_TW, linear.weight, linear.bias, targets_T, self, torch.is_grad_enabled()
            )
        return loss


class _ChunkedLoss(torch.autograd.Function):
    """Works out the gradients in the forward pass, while a chunk's logits are still at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_TW: Tensor,
        weight_VW: Tensor,
        bias_V: Tensor | None,
        targets_T: Tensor,
        head: Head,
        training: bool,
    ) -> Tensor:
        d_hidden, d_weight, d_bias = ctx.gradients = [
            torch.zeros_like(tensor) if training and needed and tensor is not None else None
            for tensor, needed in zip(
                (hidden_TW, weight_VW, bias_V), ctx.needs_input_grad, strict=False
            )
        ]
        weight_VW = weight_VW.to(hidden_TW.dtype)
        bias_V = None if bias_V is None else bias_V.to(hidden_TW.dtype)
        loss = hidden_TW.new_zeros((), dtype=torch.float32)
        for rows in _chunks(len(targets_T), len(weight_VW), hidden_TW.device):
            logits_TV = nn.functional.linear(hidden_TW[rows], weight_VW, bias_V)
            part, d_logits = head.score(
                logits_TV, targets_T[rows], head.scale, head.softcap, training
            )
            loss += part
            if d_hidden is not None:
                torch.mm(d_logits, weight_VW, out=d_hidden[rows])
            if d_weight is not None and d_weight.dtype == d_logits.dtype:
                d_weight.addmm_(d_logits.T, hidden_TW[rows])
            elif d_weight is not None:
                d_weight += d_logits.T @ hidden_TW[rows]
            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=d_bias.dtype)
            del logits_TV, d_logits  # or the next chunk would be allocated beside them
        return loss

    @staticmethod
    def backward(ctx: Any, *d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [None if gradient is None else gradient.mul_(d_loss[0]) for gradient in gradients]
        return *scaled, None, None, None


def _chunks(targets: int, vocabulary: int, device: torch.device) -> list[slice]:
    count = -(-targets * vocabulary // _CHUNK_ELEMENTS[device.type])
    return [slice(targets * n // count, targets * (n + 1) // count) for n in range(count)]
