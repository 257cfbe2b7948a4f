"""Every private API of torch, transformers and kernels that training depends on.

They may change in any release. tests/training/system/test_internals.py says which one did.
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


def softmax_backward_(gradient: Tensor, weights: Tensor) -> None:
    """Turn the gradient of softmax's `weights` into that of its scores, in place."""
    backward = torch.ops.aten._softmax_backward_data
    backward.out(gradient, weights, -1, weights.dtype, grad_input=gradient)


def reset_ddp_reducer(ddp: DistributedDataParallel) -> None:
    """Cancel the gradient all-reduce that DDP expects after a forward pass.

    DDP then rebuilds its buckets, as it does at its start.
    """
    ddp.reducer._reset_state()
    ddp.require_forward_param_sync = True


def enable_expandable_segments() -> None:
    """Micro-batches vary in size, which fragments the CUDA allocator's fixed segments.

    The public switch is an environment variable, which is read too early for a library to set it.
    """
    chosen = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    if sys.platform == "linux" and not chosen:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


@contextmanager
def dynamic_shape_compilation() -> Iterator[None]:
    """Turn off two defaults of the compiler that cause graph breaks and recompilation.

    Under DDP it splits a graph at each bucket, though layers compiled one by one already overlap
    with the all-reduce. With duck shapes it assumes that sizes which are equal once always are.
    """
    from torch._dynamo import config
    from torch.fx.experimental import _config

    dynamo: Any = config
    shapes: Any = _config
    with dynamo.patch(optimize_ddp=False), shapes.patch(use_duck_shape=False):
        yield


def before_kernel_loads(check: Callable[[str], None]) -> None:
    """Call `check` with the repository of each Hub kernel, before any library downloads it."""
    from kernels._internals import load

    resolve = load.resolve_kernel_tree

    def checked(*, kernel: Any, **others: Any) -> Any:
        check(kernel.repo_id)
        return resolve(kernel=kernel, **others)

    load.resolve_kernel_tree = checked


def attention_of(config: Any) -> str | None:
    return config._attn_implementation


@contextmanager
def use_attention(config: Any, name: str) -> Iterator[None]:
    """The public `set_attn_implementation` inspects the model each time, and may decline."""
    own, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = own


@contextmanager
def use_experts(config: Any, name: str) -> Iterator[None]:
    """The same for the implementation of stacked experts."""
    own, config._experts_implementation = config._experts_implementation, name
    try:
        yield
    finally:
        config._experts_implementation = own
