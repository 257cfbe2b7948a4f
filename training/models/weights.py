"""Casts, frees and moves a model's weights in place, with no second copy of them all."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .layers import repeated_layers


def cast_weights(model: Any, dtype: torch.dtype) -> Any:
    """Cast the parameters, but not 4-bit ones, nor the buffers: RoPE's frequencies need fp32."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.grad, parameter.data = None, parameter.data.to(dtype)
    return model


def free_weights(weights: Iterable[Any]) -> None:
    """Give their memory back now, whatever still refers to their model."""
    for weight in weights:
        weight.grad, weight.data = None, weight.data.new_empty(0)
        if state := getattr(weight, "quant_state", None):
            state.absmax = None


def stream_layers(model: Any, device: torch.device, budget_bytes: float = 0) -> Any:
    """Makes a model on the host run on `device`, for inference.

    All but its layers move there, and as many layers as `budget_bytes` then holds. Each of the
    others is copied there for its own forward pass only.
    """
    if model.device.type == device.type:
        return model
    resident, streamed, needed = repeated_layers(model), [], _bytes(model)
    while resident and needed > budget_bytes:
        streamed.append(resident.pop())
        needed -= _bytes(streamed[-1])
    for tensor in _tensors(model) - _tensors(nn.ModuleList(streamed)):
        tensor.data = tensor.data.to(device)
    for layer in streamed:
        _copy_on_use(layer, device)
    return model


def _copy_on_use(layer: nn.Module, device: torch.device) -> None:
    on_host: dict[Tensor, Tensor] = {}

    @torch.inference_mode(False)
    def arrive(layer: nn.Module, *_: Any) -> None:
        for tensor in _tensors(layer):
            on_host[tensor], tensor.data = tensor.data, tensor.data.to(device)

    @torch.inference_mode(False)
    def leave(*_: Any) -> None:
        while on_host:
            tensor, data = on_host.popitem()
            tensor.data = data

    layer.register_forward_pre_hook(arrive)
    layer.register_forward_hook(leave, always_call=True)


def _tensors(module: nn.Module) -> set[Tensor]:
    return set(chain(module.parameters(), module.buffers()))


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in _tensors(module))
