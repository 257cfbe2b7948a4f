"""What the machine can do at best, and what else it is doing."""

import os
import platform
import time
from pathlib import Path

import psutil
import torch

from fournee.training.forward.cpu.products import fastest_products

_SHAPES = {
    "cpu": [(2048, 2048, 2048), (1024, 576, 1536), (1024, 512, 512)],
    "cuda": [(8192, 8192, 8192), (16384, 2048, 11008)],
}


def describe(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if "model name" in line), None)
    return f"{torch.get_num_threads()} threads of {name or platform.processor()}"


def matrix_peak(device: str) -> float:
    """FLOP/s of the fastest matrix product, in the precision that training uses."""
    with fastest_products():
        best = max(_product_rate(device, *shape) for shape in _SHAPES[device])
    torch.cuda.empty_cache()
    return best


def _product_rate(device: str, rows: int, inner: int, columns: int) -> float:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    left, right, product = (
        torch.randn(shape, dtype=dtype, device=device)
        for shape in ((rows, inner), (inner, columns), (rows, columns))
    )
    seconds = []
    for _ in range(8):
        began = time.perf_counter()
        torch.mm(left, right, out=product)[0, 0].item()  # reading the result waits for a GPU
        seconds.append(time.perf_counter() - began)
    return 2 * rows * inner * columns / min(seconds)


class OtherLoad:
    """The share of the machine's CPU time that went to neither this process nor its children."""

    def __init__(self) -> None:
        self._start = self._clocks()

    def share(self) -> float:
        total, others = (now - then for now, then in zip(self._clocks(), self._start, strict=True))
        return max(0.0, others / total)

    @staticmethod
    def _clocks() -> tuple[float, float]:
        machine = psutil.cpu_times()
        idle = machine.idle + getattr(machine, "iowait", 0)
        return sum(machine), sum(machine) - idle - sum(os.times()[:4])
