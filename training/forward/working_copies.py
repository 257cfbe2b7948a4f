"""Half-precision copies of the weights of linear layers, cast once for a whole step.

Autocast casts every weight for each micro-batch, and autograd then casts its gradient back and
adds it. Here the product that gives a weight's gradient adds it to the fp32 gradient itself.
Shapes are named by suffix: T tokens, I a layer's inputs, O its outputs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_COPIES: dict[Tensor, Tensor] = {}  # by weight
_WEIGHTS: dict[torch.UntypedStorage, Tensor] = {}  # by the memory of its copy


def worth_copying(model: nn.Module) -> list[nn.Linear]:
    return [
        module
        for module in model.modules()
        if type(module) is nn.Linear
        and "forward" not in vars(module)
        and module.weight.requires_grad
        and module.weight.dtype == torch.float32
    ]


@contextmanager
def working_copies(linears: Sequence[nn.Linear], dtype: torch.dtype) -> Iterator[None]:
    """The weights must not change meanwhile."""
    # As parameters, their shapes are constants to the compiler.
    copies: dict[Tensor, Tensor] = {
        linear.weight: nn.Parameter(linear.weight.detach().to(dtype), requires_grad=False)
        for linear in linears
    }
    _COPIES.update(copies)
    _WEIGHTS.update({copy.untyped_storage(): weight for weight, copy in copies.items()})
    # The compiler would know a stand-in for `forward` by its identity, and start anew each step.
    for linear in linears:
        vars(linear)["copy_OI"], linear.__class__ = copies[linear.weight], _LinearWithCopy
    try:
        yield
    finally:
        for linear in linears:
            linear.__class__ = nn.Linear
            del vars(linear)["copy_OI"]
        for weight in copies:
            del _WEIGHTS[_COPIES.pop(weight).untyped_storage()]


def copy_of(weight: Tensor) -> Tensor | None:
    return _COPIES.get(weight)


def gradient_behind(copy: Tensor) -> Tensor:
    """The fp32 gradient of the weight that this is a copy of."""
    weight = _WEIGHTS[copy.untyped_storage()]
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:  # only CUDA has a product whose sum is wider than its factors
        total += left @ right


class _LinearWithCopy(nn.Linear):
    copy_OI: Tensor

    def forward(self, input: Tensor) -> Tensor:
        x, training = input.to(self.copy_OI.dtype), torch.is_grad_enabled()
        # Where `x` needs no gradient, a compiler would drop `_backward`, and the weight's with it.
        if not (training and x.requires_grad):
            return nn.functional.linear(x, self.weight if training else self.copy_OI, self.bias)
        output = _linear(x, self.weight, self.copy_OI)
        return output if self.bias is None else output + self.bias.to(output.dtype)


def multiply(x: Tensor, weight_OI: Tensor, copy_OI: Tensor) -> Tensor:
    """Takes the weight too, so that autograd tells DDP when its gradient is complete."""
    return nn.functional.linear(x, copy_OI)


def multiply_back(d_output: Tensor, x: Tensor, copy_OI: Tensor) -> Tensor:
    """Gives the gradient of `x`. It finds the weight's gradient for itself, so a compiled graph
    never holds that, and cannot copy it."""
    d_output_TO, x_TI = d_output.reshape(-1, len(copy_OI)), x.reshape(-1, x.shape[-1])
    add_product(gradient_behind(copy_OI), d_output_TO.T, x_TI)
    return (d_output_TO @ copy_OI).view(x.shape)


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[2])


_linear = torch.library.custom_op("fournee::linear", multiply, mutates_args=())
_backward = torch.library.custom_op("fournee::linear_backward", multiply_back, mutates_args=())
_linear.register_fake(lambda x, weight, copy: x.new_empty(*x.shape[:-1], len(copy)))
_backward.register_fake(lambda d_output, x, copy: x.new_empty(x.shape))
_linear.register_autograd(
    lambda ctx, d_output: (_backward(d_output, *ctx.saved_tensors), None, None), setup_context=_keep
)
