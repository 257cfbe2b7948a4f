"""What the stand-in GPU can tell: launches, waits, captures, compilations and memory."""

import ctypes
from dataclasses import astuple, dataclass

import torch
from torch._dynamo.utils import counters

from fournee.training import Callback


@dataclass(frozen=True)
class Counts:
    launches: int
    waits: int
    fp32_products: int
    captures: int  # of CUDA graphs
    graphs: int  # that torch.compile made

    @classmethod
    def now(cls):
        driver = ctypes.CDLL("libcuda.so.1")
        names = "launches", "waits", "fp32_products", "captures"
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
