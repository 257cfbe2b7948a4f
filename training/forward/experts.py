"""Stacked experts in the run's precision.

Autocast does not cover grouped matrix products. With fp32 weights they run in fp32, where torch has
no grouped kernel: it reads each layer's routing back to the host, and loops over the experts.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

IMPLEMENTATION = "fournee_grouped"
_MATRICES = ("gate_up_proj", "up_proj", "down_proj")


def has_wider_experts(model: nn.Module, dtype: torch.dtype) -> bool:
    """Whether experts that use transformers' interface have weights wider than `dtype`."""
    stacks: list[Any] = [module for module in model.modules() if hasattr(module, "is_transposed")]
    return any(experts.down_proj.dtype.itemsize > dtype.itemsize for experts in stacks)


class _CastExperts:
    """The experts, with their matrices cast as they are read."""

    def __init__(self, experts: nn.Module, dtype: torch.dtype) -> None:
        self.experts, self.dtype = experts, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.experts, name)
        return value.to(self.dtype) if name in _MATRICES else value


def _grouped(experts: nn.Module, hidden_states: Tensor, *routing: Any, **named: Any) -> Tensor:
    dtype = torch.get_autocast_dtype(hidden_states.device.type)
    cast: Any = _CastExperts(experts, dtype)
    output = grouped_mm_experts_forward(cast, hidden_states.to(dtype), *routing, **named)
    return output.to(hidden_states.dtype)


ExpertsInterface.register(IMPLEMENTATION, _grouped)
