"""Muon: momentum whose update is made orthogonal.

torch's own iterates in bf16, many times slower than fp32 on most CPUs, and takes no shards.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..distributed import shards

# Five rounds of this quintic bring every singular value close to 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5


class Muon(torch.optim.Optimizer):
    def __init__(
        self, matrices: Iterable[Tensor], lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(matrices, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is None:
                    continue
                if not self.state[matrix]:
                    self.state[matrix]["velocity"] = torch.zeros_like(matrix)
                velocity = self.state[matrix]["velocity"].lerp_(matrix.grad, 1 - group["momentum"])
                update = orthogonalise(shards.whole(matrix.grad.lerp(velocity, group["momentum"])))
                rate = group["lr"] * max(1.0, matrix.shape[0] / matrix.shape[1]) ** 0.5
                rows = shards.local(matrix).mul_(1 - group["lr"] * group["weight_decay"])
                rows.sub_(shards.own_rows(update, matrix), alpha=rate)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration, on whichever side gives the smaller Gram matrix."""
    a, b, c = _COEFFICIENTS
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / (x.norm() + 1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if tall else x).to(matrix.dtype)
