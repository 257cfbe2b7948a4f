"""The dtypes of a run: of its arithmetic, and of the weights that it trains."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import UserError

_HALF_DTYPES = {"bf16": torch.bfloat16, "pure-bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    name: str
    device: torch.device

    @classmethod
    def choose(cls, wanted: str, device: torch.device) -> "Precision":
        on_gpu = device.type == "cuda"
        ampere = on_gpu and torch.cuda.get_device_capability(device) >= (8, 0)
        if wanted == "auto":
            wanted = "bf16" if ampere else "fp16" if on_gpu else "fp32"
        if not ampere and (wanted == "tf32" or (wanted.endswith("bf16") and on_gpu)):
            raise UserError(
                f"train.precision: {wanted} needs an Ampere or later GPU. Set it to auto."
            )
        if on_gpu:
            torch.set_float32_matmul_precision("highest" if wanted == "fp32" else "high")
        return cls(wanted, device)

    @property
    def dtype(self) -> torch.dtype:
        return _HALF_DTYPES.get(self.name, torch.float32)

    @property
    def trained_dtype(self) -> torch.dtype:
        """fp32 keeps small updates. In bf16, stochastic rounding keeps them on average."""
        return torch.bfloat16 if self.name == "pure-bf16" else torch.float32

    @property
    def tolerance(self) -> float:
        """How far two correct ways to compute one loss may differ, relatively."""
        return 2e-5 if self.name == "fp32" else 1e-2

    @property
    def gradient_tolerance(self) -> float:
        """The same for one weight's gradient, which rounding moves much further."""
        return 1e-2 if self.name == "fp32" else 0.25

    def autocast(self) -> AbstractContextManager[Any]:
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)
