"""A card as a seller offers it: by its name, or by its memory, speed and price."""

import math
from dataclasses import dataclass, replace

from ..errors import UserError, did_you_mean
from .devices import Gpu, find_gpu

_FIGURES = ("memory", "tflops", "price")
_EXAMPLE = "mi300x,memory=192,tflops=1300,price=2.5"


@dataclass(frozen=True)
class Offer:
    gpu: Gpu
    price: float | None = None  # of one card for an hour

    @classmethod
    def parse(cls, text: str) -> "Offer":
        name, *stated = (part.strip() for part in text.split(","))
        figures = dict(_figure(part, text) for part in stated)
        if {"memory", "tflops"} <= figures.keys():
            return cls(Gpu(name, "", figures["memory"], figures["tflops"]), figures.get("price"))
        try:
            known = find_gpu(name)
        except UserError as error:
            raise UserError(f"{error} Any other goes by its figures: --gpu {_EXAMPLE}.") from None
        memory, speed = figures.get("memory"), figures.get("tflops")
        gpu = replace(
            known, memory_gb=memory or known.memory_gb, teraflops=speed or known.teraflops
        )
        return cls(gpu, figures.get("price"))


def _figure(part: str, text: str) -> tuple[str, float]:
    key, _, written = (half.strip() for half in part.partition("="))
    if key not in _FIGURES:
        advice = did_you_mean(key, _FIGURES)
        raise UserError(f"--gpu {text}: {key!r} is not a figure.{advice} Write it as {_EXAMPLE}.")
    try:
        value = float(written.lower().removeprefix("$").removesuffix("gb"))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise UserError(f"--gpu {text}: {key} must be a number above 0, as in {_EXAMPLE}.")
    return key, value
