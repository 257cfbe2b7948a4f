"""Which library multiplies fp32 matrices on a CPU.

PyTorch gives them to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it, but
is only called once PyTorch may round to bf16. oneDNN rounds to bf16 only on CPUs with AMX, and
otherwise computes in full fp32.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...models.layers import Forwards

# oneDNN and PyTorch's layer over it each keep a kernel for the last 1,024 shapes. Packs seldom
# repeat a shape, so a run would keep growing, by about 450 MB, long after its dry run.
_KERNELS_KEPT = 256
_FEW_ROWS = range(2, 65)
_ONEDNN: Any = torch.backends.mkldnn.matmul  # pyright: ignore[reportAttributeAccessIssue]


def matmul_backend(device: torch.device) -> AbstractContextManager[None]:
    """Hold this over a forward pass and its backward pass. On a GPU the switch would gain nothing,
    and make torch raise when its compiler asks for the precision."""
    return fastest_products() if device.type == "cpu" else nullcontext()


def fastest_products() -> AbstractContextManager[None]:
    return _through_onednn() if prefers_onednn() else nullcontext()


@cache
def prefers_onednn() -> bool:
    """Nothing here is timed, so that a resumed run adds in the same order."""
    cpu = torch.cpu.get_capabilities()
    suited = _is_amd() and cpu.get("avx512_bw") and not cpu.get("amx_tile")
    if not (suited and torch.backends.mkldnn.is_available()):
        return False
    for cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache_size, str(_KERNELS_KEPT))  # read at the first product
    return _keeps_every_bit()


def few_row_forwards(model: nn.Module) -> Forwards:
    """For decoding: on AMD's processors, MKL is faster at a few rows if the weights come first."""
    if not _is_amd() or _ONEDNN.fp32_precision == "bf16":
        return {}
    return {
        module: partial(_weights_first, module)
        for module in model.modules()
        if type(module) is nn.Linear and type(module.weight) is nn.Parameter
        if module.weight.dtype == torch.float32 and "forward" not in vars(module)
    }


def _weights_first(linear: nn.Linear, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) not in _FEW_ROWS:
        return nn.Linear.forward(linear, x)
    output = (linear.weight @ rows.T).T.contiguous().view(*x.shape[:-1], -1)
    return output if linear.bias is None else output.add_(linear.bias)


def _is_amd() -> bool:
    return "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))


@contextmanager
def _through_onednn() -> Iterator[None]:
    before, _ONEDNN.fp32_precision = _ONEDNN.fp32_precision, "bf16"
    try:
        yield
    finally:
        _ONEDNN.fp32_precision = before


def _keeps_every_bit() -> bool:
    """In case a later oneDNN does round: a product with the identity must change nothing."""
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    full = torch.full_like(identity, 1 + 2**-23)
    with _through_onednn(), torch.autocast("cpu", enabled=False):
        return torch.equal(full @ identity, full) and torch.equal(identity @ full.T, full)
