"""Tensors that may be split between devices. FSDP2 splits them by rows, and only by rows."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """The rows that this device holds, sharing their memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def whole(tensor: Any) -> Tensor:
    """All rows. Every device must call this together."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def first_row(tensor: Any) -> int:
    if not is_sharded(tensor):
        return 0
    mesh = tensor.device_mesh
    rows_each = -(-len(tensor) // mesh.size(mesh.ndim - 1))
    return min(len(tensor), rows_each * mesh.get_coordinate()[-1])


def is_first_copy(tensor: Any, rank: int) -> bool:
    """Whether this device, of all that hold the same rows, is the one to write them."""
    return not any(tensor.device_mesh.get_coordinate()[:-1]) if is_sharded(tensor) else rank == 0


def own_rows(values: Tensor, like: Tensor) -> Tensor:
    """The part of the whole tensor `values` that this device holds of `like`."""
    if not is_sharded(like):
        return values
    return values[first_row(like) :][: len(local(like))]


@torch.no_grad()
def fill(tensor: Tensor, values: Tensor) -> None:
    local(tensor).copy_(own_rows(values, tensor))
