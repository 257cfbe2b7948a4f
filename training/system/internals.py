"""The private names of torch, transformers and kernels that the engine cannot do without.

They may change in any release. tests/training/test_internals.py says which one did.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only


def map_nested(change: Callable[[Tensor], Tensor], nest: Any) -> Any:
    return tree_map_only(Tensor, change, nest)


def through_softmax(gradient: Tensor, weights: Tensor) -> None:
    """Turn the gradient of softmax's `weights` into that of its scores, in place."""
    backward = torch.ops.aten._softmax_backward_data
    backward.out(gradient, weights, -1, weights.dtype, grad_input=gradient)


def forget_reduction(ddp: DistributedDataParallel) -> None:
    """Undo a forward pass's promise that its backward pass will reduce the gradients.

    DDP then lays out new buckets, as it does at its start.
    """
    ddp.reducer._reset_state()
    ddp.require_forward_param_sync = True


def let_gpu_segments_grow() -> None:
    """Each micro-batch has its own size, which fragments memory that is held in fixed segments.

    The public way is an environment variable, which is read too early for a library to set it.
    """
    chosen = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    if sys.platform == "linux" and not chosen:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


@contextmanager
def whole_graphs_for_any_size() -> Iterator[None]:
    """Under DDP the compiler cuts a graph at each bucket, though layers that are compiled one by
    one already overlap with the reduction. It also takes sizes that happen to be equal for one."""
    from torch._dynamo import config
    from torch.fx.experimental import _config

    dynamo: Any = config
    shapes: Any = _config
    with dynamo.patch(optimize_ddp=False), shapes.patch(use_duck_shape=False):
        yield


def let_sizes_vary(tensor: Tensor, *dimensions: int) -> None:
    """A graph that is compiled for this tensor serves other sizes in these dimensions."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dimensions))


def before_kernel_loads(check: Callable[[str], None]) -> None:
    """Every kernel that any library takes from the Hub passes here, before the first request."""
    from kernels._internals import load

    resolve = load.resolve_kernel_tree

    def checked(*, kernel: Any, **others: Any) -> Any:
        check(kernel.repo_id)
        return resolve(kernel=kernel, **others)

    load.resolve_kernel_tree = checked


def attention_of(config: Any) -> str | None:
    return config._attn_implementation


@contextmanager
def attention_named(config: Any, name: str) -> Iterator[None]:
    """The public `set_attn_implementation` inspects the model each time, and may decline."""
    own, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = own
