"""What the stand-in GPU can tell: launches, waits, compilations and memory."""

import ctypes
from dataclasses import astuple, dataclass

import torch
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.utils import counters

from fournee.training import Callback
from fournee.training.sampling import rows


@dataclass(frozen=True)
class Counts:
    launches: int
    waits: int
    fp32_products: int
    graphs: int

    @classmethod
    def now(cls):
        driver = ctypes.CDLL("libcuda.so.1")
        names = "launches", "waits", "fp32_products"
        counted = (ctypes.c_long.in_dll(driver, f"stand_in_{name}").value for name in names)
        return cls(*counted, graphs=counters["stats"]["unique_graphs"])

    def __sub__(self, earlier):
        return Counts(*(a - b for a, b in zip(astuple(self), astuple(earlier), strict=True)))


class Meter(Callback):
    """Each step's counts, and the memory that is held at its end."""

    def __init__(self):
        self.steps, self.held = [], []

    def on_step_start(self, step):
        self._before = Counts.now()

    def on_step_end(self, record):
        self.steps.append(Counts.now() - self._before)
        self.held.append(torch.cuda.memory_allocated())


def sampler_graphs():
    return len(_debug_get_cache_entry_list(rows._write.__code__))
