"""The parts of the self-test. Each runs and reports alone.

To add one, write a function of a `Machine` that says what it found, and enter it in a table here.
"""

import gc
import os
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Literal

import torch

from ..disk.stored import Record
from ..errors import UserError, did_you_mean
from ..planning.devices import GIB
from .checks import CHECKS
from .inference import INFERENCE
from .machine import CheckFailed, Machine, Mismatch, Skip
from .memory import MEMORY
from .objectives import OBJECTIVES
from .speed import baseline_speed, engine_speed
from .workers import TIMEOUT_SECONDS, call_in, new_processes
from .workloads import WORKLOADS, Speed, shallow

_SIDES = {"": engine_speed, "_baseline": baseline_speed}
TIMINGS = {
    name + side: partial(timing, workload)
    for name, workload in WORKLOADS.items()
    for side, timing in _SIDES.items()
}
_WARM_UPS = {
    f"{name}{side}_warm_up": partial(timing, partial(shallow, workload))
    for name, workload in WORKLOADS.items()
    for side, timing in _SIDES.items()
}
PARTS: dict[str, Callable[[Machine], str | Speed]] = {
    **CHECKS,
    **OBJECTIVES,
    **MEMORY,
    **INFERENCE,
    **TIMINGS,
}
_SHORT = [*CHECKS, "large_batch", "large_batch_baseline"]
_CHECK_BYTES, _CHECK_CORES = 19 * GIB, 3  # GPU memory and host cores for each concurrent check


class PartResult(Record):
    check: str
    result: Literal["passed", "mismatch", "failed", "skipped"]
    """`mismatch`: it ran to its end, and a value differs. `failed`: anything else went wrong."""
    detail: str
    seconds: float
    speed: Speed | None = None

    def __str__(self) -> str:
        label = f"{self.result:<10}{self.check:<22}{self.seconds:>4.0f} s  "
        return label + textwrap.indent(self.detail, " " * len(label)).lstrip()


def chosen_parts(full: bool, only: Sequence[str] = ()) -> list[str]:
    for name in only:
        if name not in PARTS:
            raise UserError(
                f"--only: the self-test has no part {name!r}.{did_you_mean(name, PARTS)} Choose "
                f"from {', '.join(PARTS)}."
            )
    return [name for name in PARTS if name in (only or (PARTS if full else _SHORT))]


def run_parts(names: Sequence[str], machine: Machine) -> Iterator[PartResult]:
    # Timings need the GPU to themselves, so their graphs are compiled, and cached, beforehand.
    count = _concurrency(machine)
    warm_ups = [f"{name}_warm_up" for name in names if name in TIMINGS and count > 1]
    checks = [name for name in names if name not in TIMINGS]
    outcomes = _run_together([*checks, *warm_ups], machine, count)
    yield from (outcome for outcome in outcomes if outcome.check in checks)
    # A new process for each timing, so that its peak memory is its own. They start together.
    processes = {name: new_processes() for name in names if name in TIMINGS}
    for started in [process.submit(_imported) for process in processes.values()]:
        started.exception()
    for name, process in processes.items():
        with process:
            yield _run_in(process, name, machine)


def run_part(name: str, machine: Machine) -> PartResult:
    began, speed = time.monotonic(), None
    try:
        found = (PARTS | _WARM_UPS)[name](machine)
        result, detail, speed = "passed", str(found), found if isinstance(found, Speed) else None
    except Skip as reason:
        result, detail = "skipped", str(reason)
    except Mismatch as mismatch:
        result, detail = "mismatch", str(mismatch)
    except CheckFailed as fault:
        result, detail = "failed", str(fault)
    except Exception:
        result, detail = "failed", traceback.format_exc().rstrip()
    seconds = time.monotonic() - began
    return PartResult(check=name, result=result, detail=detail, seconds=seconds, speed=speed)


def _concurrency(machine: Machine) -> int:
    """On a GPU the checks mostly wait for the compiler, so a few can run at once."""
    cores = (os.cpu_count() or 1) // _CHECK_CORES
    return max(1, min(machine.devices.memory_bytes // _CHECK_BYTES, cores) * machine.has_gpu)


def _run_together(names: Sequence[str], machine: Machine, count: int) -> Iterator[PartResult]:
    idle = SimpleQueue[ProcessPoolExecutor]()
    for _ in range(count):
        idle.put(new_processes())

    def run(name: str) -> PartResult:
        outcome = _run_in(process := idle.get(), name, machine)
        if outcome.result == "failed":  # the process may be dead, or its CUDA context corrupted
            process.shutdown()
            process = new_processes()
        idle.put(process)
        return outcome

    with ThreadPoolExecutor(count) as threads:
        yield from threads.map(run, names)
    while not idle.empty():
        idle.get().shutdown()


def _run_in(process: ProcessPoolExecutor, name: str, machine: Machine) -> PartResult:
    began = time.monotonic()
    try:
        return call_in(process, _run_clean, name, machine)
    except BrokenExecutor:
        seconds = time.monotonic() - began
        cause = "hung" if seconds > TIMEOUT_SECONDS else "crashed, or was killed for its memory"
        return PartResult(
            check=name, result="failed", detail=f"its process {cause}", seconds=seconds
        )


def _imported() -> None:
    """To call this, a process has to import the engine."""


def _run_clean(name: str, machine: Machine) -> PartResult:
    torch.compiler.reset()  # or the graphs of earlier parts would count toward its limit
    gc.collect()
    torch.cuda.empty_cache()
    return run_part(name, machine)
