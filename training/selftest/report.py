"""Runs the checks and the timing, and prints all that a bug report needs."""

import platform
import sys
import textwrap
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch

from ..engine.precision import Precision
from ..planning.devices import Devices, detect_devices
from ..stored import Record, StoredRecord
from ..units import duration, percent, size
from .checks import CHECKS, Fault, Machine, NotHere
from .random_runs import show_warnings_only
from .speed import Speed, measure_speed

_PACKAGES = ("fournee", "torch", "transformers", "huggingface_hub", "triton", "flash_attn")


class Finding(Record):
    check: str
    result: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float

    def __str__(self) -> str:
        detail = textwrap.indent(self.detail, " " * 26).lstrip()
        return f"{self.result:<9}{self.check.replace('_', ' '):<17}{detail}"


class SelfTest(StoredRecord):
    passed: bool
    environment: dict[str, str]
    checks: list[Finding]
    speed: Speed | None
    seconds: float


def print_selftest(as_json: bool) -> bool:
    """Whether all went well. Each line is printed as it is known, in case the process dies."""
    stream = sys.stderr if as_json else sys.stdout
    outcome = run_selftest(lambda line: print(line, file=stream, flush=True))
    if as_json:
        print(outcome.model_dump_json(indent=2))
    return outcome.passed


def run_selftest(show: Callable[[str], None]) -> SelfTest:
    began, devices = time.monotonic(), detect_devices()
    show_warnings_only()
    precision = Precision.choose("auto", torch.device("cuda:0" if devices.is_gpu else "cpu"))
    environment = _environment(devices, precision)
    show("".join(f"{name:<17}{value}\n" for name, value in environment.items()))

    findings, speeds = [], []

    def speed(machine: Machine) -> str:
        if any(finding.result == "failed" for finding in findings):
            raise NotHere("the speed of wrong training means nothing")
        torch.cuda.empty_cache()
        speeds.append(measure_speed(devices, machine.scratch))
        return _speed_table(speeds[0])

    with TemporaryDirectory(prefix="fournee-") as scratch:
        for check in (*CHECKS, speed):
            findings.append(run_check(check, Machine(precision, devices.count, Path(scratch))))
            show(str(findings[-1]))
    passed = all(finding.result != "failed" for finding in findings)
    seconds = time.monotonic() - began
    verdict = "No fault was found" if passed else "Do not train here. Report all of this output"
    show(f"\n{verdict}. The self-test took {duration(seconds)}.")
    measured = next(iter(speeds), None)
    return SelfTest(
        passed=passed, environment=environment, checks=findings, speed=measured, seconds=seconds
    )


def run_check(check: Callable[[Machine], str], machine: Machine) -> Finding:
    began = time.monotonic()
    try:
        result, detail = "passed", check(machine)
    except NotHere as reason:
        result, detail = "skipped", str(reason)
    except Fault as fault:
        result, detail = "failed", str(fault)
    except Exception:
        result, detail = "failed", traceback.format_exc().rstrip()
    seconds = time.monotonic() - began
    return Finding(check=check.__name__, result=result, detail=detail, seconds=seconds)


def _environment(devices: Devices, precision: Precision) -> dict[str, str]:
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
    return found | {"precision": precision.name}


def _speed_table(speed: Speed) -> str:
    lines = [
        f"{speed.model}'s shape, {speed.batch_size} chats ({speed.batch_tokens:,} tokens) a step, "
        f"{speed.attention}",
        f"{'':<20}{'tokens/s':>10}{'MFU':>8}{'memory':>11}",
    ]
    for name, pace in (("Fournée", speed.fournee), ("plain transformers", speed.plain)):
        figures = f"{percent(pace.mfu):>8}{size(pace.peak_memory_bytes):>11}"
        lines.append(f"{name:<20}{pace.tokens_per_second:>10,.0f}{figures}")
    return "\n".join(lines)
