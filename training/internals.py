"""The private names of torch and transformers that the engine cannot do without.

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
    """Undo a forward pass's promise that its backward pass will reduce the gradients."""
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
def attention_named(config: Any, name: str) -> Iterator[None]:
    """The public `set_attn_implementation` inspects the model each time, and may decline."""
    own, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = own
