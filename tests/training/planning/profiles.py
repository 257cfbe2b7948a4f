"""Profiles with round numbers, so that a test can work out the right answer by hand."""

from fournee.training.records import Method, Placement, Profile, StepRecord
from fournee.training.settings.experiment import Experiment

METHOD = Method(
    placement=Placement(),
    precision="fp32",
    fast_path=True,
    attention="sdpa",
    micro_batch_tokens=1000,
    parameters=10**8,
    trainable_parameters=10**8,
    peak_flops=1e10,
)


def experiment(**sections):
    usual = {"model": {"name": "a/model"}, "data": {"source": "chats.jsonl"}}
    return Experiment.model_validate(usual | {"train": {"batch_size": 10}} | sections)


def step(number=1, **changes):
    usual = {"passes": 0.0, "loss": 1.0, "lr": 1e-4, "grad_norm": 1.0, "applied": True}
    work = {"samples": 10, "tokens": 1000, "flops": 1e9, "seconds": 1.0, "wait_seconds": 0.0}
    return StepRecord(step=number, memory_bytes=2**30, **usual | work | changes)


def profile(**changes):
    """A step of 10 samples takes a second, and a pass is 1,000 steps."""
    usual = {
        "method": METHOD,
        "steps": [step(number) for number in range(1, 11)],
        "startup_seconds": 7.0,
        "validation_seconds": 2.0,
        "save_seconds": 0.5,
        "export_seconds": 3.0,
        "peak_memory_bytes": 2**30,
        "checkpoint_bytes": 12 * 10**8,
        "export_bytes": 4 * 10**8,
        "samples": 10_000,
        "tokens": 1_000_000,
        "flops": 1e12,
    }
    return Profile(**usual | changes)
