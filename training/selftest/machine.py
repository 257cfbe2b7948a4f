"""The machine that a check runs on, its tolerances, and the ways in which it does not pass."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..optim.precision import Precision
from ..planning.devices import Devices


class Mismatch(Exception):
    """Everything ran, and a value is not what it should be."""


class CheckFailed(Exception):
    """Something did not run as it should."""


class Skip(Exception):
    """The part needs hardware or a package that this machine lacks."""


@dataclass(frozen=True)
class Machine:
    devices: Devices
    scratch: Path

    @property
    def has_gpu(self) -> bool:
        return self.devices.is_gpu

    @property
    def device(self) -> torch.device:
        return torch.device("cuda:0" if self.has_gpu else "cpu")

    @property
    def precision(self) -> Precision:
        return Precision.choose("auto", self.device)

    @property
    def tolerance(self) -> float:
        """Half precision keeps three digits, and its errors add up over the layers."""
        return 1e-4 if self.precision.name == "fp32" else 5e-2

    def close(self, what: str, found: Tensor, expected: Tensor) -> str:
        return within(what, relative_error(found, expected), self.tolerance)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The norm of the difference, relative to the norm of `expected`."""
    return float((found - expected).norm().cpu() / expected.norm().cpu())


def within(what: str, error: float, allowed: float) -> str:
    if not error <= allowed:  # NaN too
        raise Mismatch(f"{what} by {error:.1e}, where rounding explains {allowed:.0e}")
    return f"{what} by {error:.1e}"
