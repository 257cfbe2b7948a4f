"""Measure free and peak memory, and recognise out-of-memory errors."""

import os
import resource
import sys
from pathlib import Path

import torch

# The CPU's allocator; CUDA and Triton, also as Inductor quotes them; cuBLAS; cuDNN.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")


def peak_memory(device: torch.device) -> int:
    """Peak allocated memory of a GPU, or this process's peak resident set on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # getrusage would count what the parent held when it started this process.
    peak = _proc_bytes("/proc/self/status", "VmHWM")
    unit = 1 if sys.platform == "darwin" else 1024
    return peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def free_host_memory() -> int:
    """What can still be allocated, within a container's limit if there is one."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    free = _proc_bytes("/proc/meminfo", "MemAvailable") or installed // 2
    if (limit := container_memory_limit()) is not None:
        return min(free, limit - _proc_bytes("/proc/self/status", "VmRSS"))
    return free


def container_memory_limit() -> int | None:
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.is_file() else ""
    return int(text) if text.isdigit() else None


def usable_gpu_memory(device: torch.device) -> int:
    """Memory that torch has reserved, plus the GPU's free memory."""
    return torch.cuda.memory_reserved(device) + torch.cuda.mem_get_info(device)[0]


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)


def _proc_bytes(file: str, key: str) -> int:
    lines = Path(file).read_text().splitlines() if Path(file).exists() else []
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(key)), 0)
