"""Device detection, and the specifications of known GPUs."""

import os
import re
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..errors import UserError, did_you_mean

GIB = 2**30
_DEVICE_FILES = Path("/dev")


@dataclass(frozen=True)
class Devices:
    """The devices that training can use on one machine."""

    device: str  # "cpu", "cuda" or "cuda:N"
    name: str
    count: int
    memory_bytes: int  # of one GPU, or of the whole machine for a CPU

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"


@dataclass(frozen=True)
class Gpu:
    """A GPU's specification. `pattern` matches the name that its driver reports."""

    key: str
    pattern: str
    memory_gb: float
    teraflops: float  # dense bf16

    def peak_flops(self, precision: str) -> float | None:
        """Plain fp32 misses the tensor cores, by a factor that differs from card to card."""
        share = _SHARE_OF_BF16_PEAK.get(precision)
        return share and share * self.teraflops * 1e12

    @property
    def memory_bytes(self) -> int:
        """Drivers report up to 8% less than the name says, on cards with error correction."""
        return int(self.memory_gb * GIB * (0.99 if self.key[:4] in ("a100", "h100") else 0.93))


# The first match wins, so a variant comes before its family.
GPUS = (
    Gpu("a100-40gb", r"\ba100.*\b40(gb?)?\b", 40, 312),
    Gpu("a100-80gb", r"\ba100\b", 80, 312),
    Gpu("h100-pcie", r"\bh100.*pcie", 80, 756),
    Gpu("h100", r"\bh100\b", 80, 989),
    Gpu("h200", r"h200", 141, 989),
    Gpu("b200", r"b200", 180, 2250),
    Gpu("l40s", r"l40s", 48, 362),
    Gpu("l4", r"\bl4\b", 24, 121),
    Gpu("a40", r"\ba40\b", 48, 150),
    Gpu("rtx-4090", r"4090\b", 24, 165),
    Gpu("rtx-3090", r"3090\b", 24, 71),
)
_SHARE_OF_BF16_PEAK = {"bf16": 1.0, "pure-bf16": 1.0, "fp16": 1.0, "tf32": 0.5}


def find_gpu(name: str) -> Gpu:
    """Look up a GPU by its key (`a100-80gb`), or by the name that a driver or a provider uses."""
    spelling = re.sub(r"[\s_]+", "-", name.strip().lower())
    stated = re.search(r"(?<!\w)(\d+)-?gb?\b|-(\d\d)$", spelling)
    gigabytes = int(stated[1] or stated[2]) if stated else None
    named = [gpu for gpu in GPUS if re.search(gpu.pattern, spelling)]
    if not gigabytes and re.search(r"\ba100\b", spelling):
        raise UserError("The A100 comes in two sizes. Write a100-40gb or a100-80gb.")
    for gpu in named:
        if gigabytes in (None, gpu.memory_gb):
            return gpu
    keys = [gpu.key for gpu in GPUS]
    cards = ", ".join(f"{gpu.key} ({gpu.memory_gb} GB)" for gpu in GPUS)
    raise UserError(
        f"{name!r} is not a known GPU.{did_you_mean(spelling, keys)} Choose from {cards}."
    )


def detect_devices(device: str = "auto") -> Devices:
    """Find what `device` (auto, cpu, cuda or cuda:N) means on this machine."""
    import torch

    visible = 0 if device == "cpu" else torch.cuda.device_count()
    if device == "auto" and not visible:
        _refuse_idle_gpu()
    if device in ("auto", "cpu") and not visible:
        return Devices("cpu", "cpu", 1, machine_memory())
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", device)
    if not match:
        raise UserError(f"{device!r} is not a device. Write auto, cpu, cuda or cuda:N.")
    index = int(match[1] or 0)
    if index >= visible:
        raise UserError(
            f"hardware.device is {device}, but torch finds {visible or 'no'} GPU(s) here. "
            "Set it to auto, or check the driver and CUDA_VISIBLE_DEVICES."
        )
    _init_cuda()
    indices = [index] if match[1] else range(visible)
    smallest = min(map(torch.cuda.get_device_properties, indices), key=lambda gpu: gpu.total_memory)
    return Devices(
        device if match[1] else "cuda", smallest.name, len(indices), smallest.total_memory
    )


def _refuse_idle_gpu() -> None:
    """Refuse a CPU-only torch on a GPU machine, or the user would pay for an idle GPU."""
    import torch

    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not (torch.version.cuda or hidden) and any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        raise UserError(
            f"This machine has an NVIDIA GPU, and torch {torch.__version__} is built without CUDA. "
            "Install a CUDA build (pytorch.org/get-started has the command), or set "
            "hardware.device: cpu."
        )


def _init_cuda() -> None:
    """torch counts the GPUs without CUDA, so it also finds those that it cannot use."""
    import torch

    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = re.split(r"\.\s|\n", str(error))[0].rstrip(".")
        if not re.search(r"too old|driver version is insufficient|forward compat", str(error)):
            raise UserError(
                f"This machine has a GPU, but CUDA does not start ({cause}). Check the driver "
                "with nvidia-smi, or set hardware.device: cpu."
            ) from error
        build, version = str(torch.version.cuda).partition(".")[0], torch.__version__.split("+")[0]
        raise UserError(
            f"This torch is built for CUDA {build}, which the NVIDIA driver here cannot run "
            f"({cause}). Choose a machine whose nvidia-smi shows CUDA Version {build} or later, "
            f"or update the driver. With a CUDA 12 driver, install the CUDA 12.6 build of torch "
            f"{version} instead: pytorch.org/get-started has the command."
        ) from error


def peak_flops(device_name: str, precision: str) -> float | None:
    """One device's peak FLOP/s, or None if unknown."""
    if device_name == "cpu":
        import torch

        return _measure_cpu(torch.get_num_threads())
    gpu = next((gpu for gpu in GPUS if re.search(gpu.pattern, device_name.lower())), None)
    # A MIG slice has its card's name and a fraction of its speed.
    return gpu.peak_flops(precision) if gpu and "MIG" not in device_name else None


@cache
def _measure_cpu(threads: int) -> float:
    """The best of a few fp32 matrix products; the best is the one that nothing interrupted."""
    import torch

    from ..forward.cpu.products import fastest_products

    rows, size = 256 * threads, 512
    left, right = torch.ones(rows, size), torch.ones(size, size)
    product = torch.empty(rows, size)
    fastest = float("inf")
    with fastest_products():
        for _ in range(20):
            start = time.perf_counter()
            torch.mm(left, right, out=product)
            fastest = min(fastest, time.perf_counter() - start)
    return 2 * rows * size * size / fastest


def machine_memory() -> int:
    """The machine's memory, or its container's limit where that is lower."""
    from ..system.memory import container_memory_limit

    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(total, container_memory_limit() or total)
