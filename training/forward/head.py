"""The output head: the one way from hidden states to log-probabilities.

It works in chunks, so the logits of a micro-batch are never all in memory.
torch's own `linear_cross_entropy` has no soft-cap and no logit scale.
Shapes are named by suffix: T targets, W the model's width, V the vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..models.compiling import Compiled
from .working_copies import add_product, copy_of, gradient_behind

# Logits in one chunk. Each chunk makes one pass over the head's gradient, so small ones are slow.
_CHUNK_ELEMENTS = {"cpu": 2**25, "cuda": 2**28}
# The same for whole distributions, of which autograd keeps several tensors while a chunk lasts.
_DISTRIBUTION_ELEMENTS = {"cpu": 2**23, "cuda": 2**26}


def _score(
    logits_TV: Tensor, targets_T: Tensor, slopes_T: Tensor | None, scale: float, cap: float | None
) -> tuple[Tensor, Tensor | None]:
    """The targets' log-probabilities. Given the loss's slope in each, also its gradient with
    respect to the logits, whose memory it reuses."""
    dtype, through_cap = logits_TV.dtype, None
    logits_TV = logits_TV.float()
    if scale != 1:
        logits_TV.mul_(scale)
    if cap:
        logits_TV.div_(cap).tanh_()
        through_cap = None if slopes_T is None else logits_TV.square().neg_().add_(1)
        logits_TV.mul_(cap)
    targets_T1 = targets_T[:, None]
    logits_TV.sub_(logits_TV.amax(-1, keepdim=True))
    chosen_T1 = logits_TV.gather(-1, targets_T1)
    total_T1 = logits_TV.exp_().sum(-1, keepdim=True)
    log_probs_T = (chosen_T1 - total_T1.log())[:, 0]
    if slopes_T is None:
        return log_probs_T, None
    logits_TV.scatter_add_(-1, targets_T1, -total_T1).mul_(slopes_T[:, None] * (-scale / total_T1))
    if through_cap is not None:
        logits_TV.mul_(through_cap)
    return log_probs_T, logits_TV.to(dtype)


@dataclass
class Head:
    """What a model does to its logits after the linear layer."""

    scale: float = 1.0
    softcap: float | None = None
    score: Callable[..., tuple[Tensor, Tensor | None]] = _score

    @classmethod
    def of(cls, config: Any) -> "Head":
        multiplier = getattr(config, "logit_scale", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        return cls(multiplier / divisor, getattr(config, "final_logit_softcapping", None))

    def compile(self, on: bool = True) -> None:
        self.score = Compiled(_score) if on else _score

    def at_temperature(self, temperature: float) -> "Head":
        """cap * tanh(x / cap) / t is the same function of x / t, with a cap of cap / t."""
        cap = self.softcap and self.softcap / temperature
        return replace(self, scale=self.scale / temperature, softcap=cap)

    def logits(self, linear: nn.Linear, hidden_TW: Tensor) -> Tensor:
        logits_TV = linear(hidden_TW).float()
        logits_TV = logits_TV if self.scale == 1 else logits_TV * self.scale
        return (logits_TV / self.softcap).tanh() * self.softcap if self.softcap else logits_TV

    def log_probs(
        self, linear: nn.Linear, hidden_TW: Tensor, targets_T: Tensor, slope: float | None = None
    ) -> Tensor:
        """If the backward pass is known to bring one `slope` for all of them, the gradients are
        computed while a chunk's logits are at hand. Otherwise it computes the logits again."""
        device, weight_VW = hidden_TW.device.type, linear.weight
        bias_V = getattr(linear, "original_module", linear).bias  # peft wraps a head to train rows
        autocast = torch.is_autocast_enabled(device)
        hidden_TW = hidden_TW.to(torch.get_autocast_dtype(device) if autocast else weight_VW.dtype)
        slope = slope if torch.is_grad_enabled() else None
        with torch.autocast(device, enabled=False):
            log_probs_T: Any = _LogProbs.apply(
                hidden_TW, weight_VW, bias_V, targets_T, self, copy_of(weight_VW), slope
            )
        return log_probs_T


class Predictions(NamedTuple):
    """One row for each target of a micro-batch."""

    rows: Tensor  # hidden states; or, with no `head`, the logits that the model computed itself
    targets: Tensor
    vocabulary: int
    head: tuple[Head, nn.Linear] | None = None

    def log_probs(self, temperature: float = 1.0, slope: float | None = None) -> Tensor:
        """Of the targets. `slope` is as for `Head.log_probs`."""
        if self.head is None:
            logits_TV = self.logits(self.rows, temperature)
            return -nn.functional.cross_entropy(logits_TV, self.targets, reduction="none")
        head, linear = self.head
        return head.at_temperature(temperature).log_probs(linear, self.rows, self.targets, slope)

    def logits(self, rows: Tensor, temperature: float) -> Tensor:
        """In fp32, for some of its rows."""
        if self.head is None:
            return rows.float() if temperature == 1 else rows.float() / temperature
        head, linear = self.head
        return head.at_temperature(temperature).logits(linear, rows)


def reduce_distributions(
    per_token: Callable[[Tensor, Tensor | None, Tensor], Tensor],
    own: Predictions,
    reference: Predictions | None,
    temperature: float,
) -> Tensor:
    """Apply `per_token(log_probs_TV, ref_log_probs_TV, targets_T)` chunk by chunk, and concatenate
    the results. The backward pass recomputes each chunk's logits."""
    models = [own, reference] if reference else [own]
    # Two models with the same tokens may still pad their vocabularies differently.
    vocabulary = min(model.vocabulary for model in models)

    def reduce(targets_T: Tensor, *rows: Tensor) -> Tensor:
        first, *second = (
            model.logits(chunk, temperature)[:, :vocabulary].log_softmax(-1)
            for model, chunk in zip(models, rows, strict=True)
        )
        return per_token(first, second[0] if second else None, targets_T)

    size = max(1, _DISTRIBUTION_ELEMENTS[own.rows.device.type] // vocabulary)
    chunks = zip(own.targets.split(size), *(m.rows.split(size) for m in models), strict=True)
    reduced: list[Any] = [checkpoint(reduce, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.cat(reduced)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.head, ctx.copy, slope = inputs
        if slope is None:
            ctx.save_for_backward(*tensors)
            ctx.gradients = None
            return _sweep(ctx, None, *tensors)[0]
        slopes_T = torch.full_like(tensors[-1], slope, dtype=torch.float32)
        log_probs_T, ctx.gradients = _sweep(ctx, slopes_T, *tensors)
        return log_probs_T

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients or _sweep(ctx, slopes[0].contiguous(), *ctx.saved_tensors)[1]
        ctx.gradients = ctx.copy = None
        return *gradients, None, None, None, None


def _sweep(
    ctx: Any,
    slopes_T: Tensor | None,
    hidden_TW: Tensor,
    weight_VW: Tensor,
    bias_V: Tensor | None,
    targets_T: Tensor,
) -> tuple[Tensor, list[Tensor | None]]:
    """The log-probabilities and, given slopes, the gradients of the hidden states and the head."""
    head, copy_VW = ctx.head, ctx.copy
    inputs = hidden_TW, weight_VW if copy_VW is None else None, bias_V
    d_hidden, d_weight, d_bias = gradients = [
        torch.zeros_like(tensor) if slopes_T is not None and needed and tensor is not None else None
        for tensor, needed in zip(inputs, ctx.needs_input_grad, strict=False)
    ]
    if copy_VW is not None and slopes_T is not None:
        d_weight = gradient_behind(copy_VW)
    weight_VW = weight_VW.to(hidden_TW.dtype) if copy_VW is None else copy_VW
    bias_V = None if bias_V is None else bias_V.to(hidden_TW.dtype)
    log_probs_T = torch.empty_like(targets_T, dtype=torch.float32)
    for rows in _chunks(len(targets_T), len(weight_VW), hidden_TW.device):
        logits_TV = nn.functional.linear(hidden_TW[rows], weight_VW, bias_V)
        slopes = None if slopes_T is None else slopes_T[rows]
        log_probs_T[rows], d_logits = head.score(
            logits_TV, targets_T[rows], slopes, head.scale, head.softcap
        )
        if d_hidden is not None:
            torch.mm(d_logits, weight_VW, out=d_hidden[rows])
        if d_weight is not None:
            add_product(d_weight, d_logits.T, hidden_TW[rows])
        if d_bias is not None:
            d_bias += d_logits.sum(0, dtype=d_bias.dtype)
        del logits_TV, d_logits  # or the next chunk would be allocated beside them
    return log_probs_T, gradients


def _chunks(targets: int, vocabulary: int, device: torch.device) -> list[slice]:
    count = -(-targets * vocabulary // _CHUNK_ELEMENTS[device.type])
    return [slice(targets * n // count, targets * (n + 1) // count) for n in range(count)]
