"""A `--gpu` argument: a known GPU's name, or any GPU's memory, speed and price."""

import math
from dataclasses import dataclass, replace

from ..errors import UserError, did_you_mean
from .devices import Gpu, find_gpu

_SPEC_KEYS = ("memory", "tflops", "price")
_EXAMPLE = "mi300x,memory=192,tflops=1300,price=2.5"


@dataclass(frozen=True)
class Offer:
    gpu: Gpu
    price: float | None = None  # per GPU-hour

    @classmethod
    def parse(cls, text: str) -> "Offer":
        name, *stated = (part.strip() for part in text.split(","))
        specs = dict(_parse_spec(part, text) for part in stated)
        if {"memory", "tflops"} <= specs.keys():
            return cls(Gpu(name, "", specs["memory"], specs["tflops"]), specs.get("price"))
        try:
            known = find_gpu(name)
        except UserError as error:
            raise UserError(f"{error} For another, give its specs: --gpu {_EXAMPLE}.") from None
        memory, speed = specs.get("memory"), specs.get("tflops")
        gpu = replace(
            known, memory_gb=memory or known.memory_gb, teraflops=speed or known.teraflops
        )
        return cls(gpu, specs.get("price"))


def _parse_spec(part: str, text: str) -> tuple[str, float]:
    key, _, written = (half.strip() for half in part.partition("="))
    if key not in _SPEC_KEYS:
        advice = did_you_mean(key, _SPEC_KEYS)
        raise UserError(f"--gpu {text}: {key!r} is not a GPU spec.{advice} Write it as {_EXAMPLE}.")
    try:
        value = float(written.lower().removeprefix("$").removesuffix("gb"))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise UserError(f"--gpu {text}: {key} must be a number above 0, as in {_EXAMPLE}.")
    return key, value
