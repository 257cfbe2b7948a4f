"""Runs the self-test, and prints all that a bug report needs."""

import os
import platform
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ..disk.stored import StoredRecord
from ..display.units import duration, size
from ..planning.devices import detect_devices
from .machine import Machine
from .parts import PartResult, chosen_parts, run_parts

_PACKAGES = (
    *("fournee", "torch", "transformers", "huggingface_hub"),
    *("triton", "flash_attn", "peft", "bitsandbytes"),
)


class SelfTest(StoredRecord):
    format: int = 2
    passed: bool
    environment: dict[str, str]
    checks: list[PartResult]
    seconds: float


def print_selftest(as_json: bool, full: bool = False, only: Sequence[str] = ()) -> bool:
    """Whether all went well. Each line is printed as it is known, in case the machine dies."""
    stream = sys.stderr if as_json else sys.stdout
    os.environ["HF_HUB_OFFLINE"] = "1"  # whatever would reach for the Hub must fail here
    parts = chosen_parts(full, only)
    outcome = run_selftest(parts, lambda line: print(line, file=stream, flush=True))
    if as_json:
        print(outcome.model_dump_json(indent=2))
    return outcome.passed


def run_selftest(parts: Sequence[str], show: Callable[[str], None]) -> SelfTest:
    began, results = time.monotonic(), []
    with TemporaryDirectory(prefix="fournee-") as scratch:
        machine = Machine(detect_devices(), Path(scratch))
        environment = _environment(machine)
        show("".join(f"{name:<17}{value}\n" for name, value in environment.items()))
        for part in run_parts(parts, machine):
            results.append(part)
            show(str(part))
    counts, seconds = Counter(part.result for part in results), time.monotonic() - began
    passed = not (counts["mismatch"] or counts["failed"])
    tally = ", ".join(f"{count} {result}" for result, count in counts.items())
    verdict = "No fault was found" if passed else "Do not train here. Report all of this output"
    show(f"\n{tally}. {verdict}. The self-test took {duration(seconds)}.")
    return SelfTest(passed=passed, environment=environment, checks=results, seconds=seconds)


def _environment(machine: Machine) -> dict[str, str]:
    devices = machine.devices
    found = {"python": platform.python_version(), "system": platform.platform()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    found["device"] = f"{devices.count} x {devices.name}, {size(devices.memory_bytes)}"
    if devices.is_gpu:
        capability = ".".join(map(str, torch.cuda.get_device_capability()))
        found["cuda"] = f"{torch.version.cuda}, compute capability {capability}"
    else:
        found["cpu"] = (
            f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        )
    return found | {"precision": machine.precision.name}
