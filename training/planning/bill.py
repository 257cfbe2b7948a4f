"""The whole bill: what is left of training, and every stage after it."""

from collections.abc import Mapping
from typing import NamedTuple

from ..records import Inference
from ..settings.experiment import Experiment
from .plan import Plan

# Rules of thumb, for what no dry run can time. docs/planning.md states them.
BETWEEN_STAGES_SECONDS = 1.0
_HASHED_BYTES_PER_SECOND = 3e8  # DVC reads each output, and copies it to its cache
NETWORK_BYTES_PER_SECOND = 5e7
_CONVERTER_SECONDS = 15
_CONVERTED_BYTES_PER_SECOND = 5e7
_BYTES_PER_PARAMETER = {"f16": 2.0, "q8_0": 1.06, "q4_k_m": 0.62}


class InferenceWork(NamedTuple):
    """The inference that a stage runs."""

    read_tokens: int = 0
    """Tokens in batched forward passes with no gradient: losses, benchmarks and prefill."""
    new_tokens: int = 0
    decode_steps: int = 0
    """Forward passes that each decode one token for a batch of answers."""

    def seconds(self, speed: Inference) -> float:
        decoding = self.decode_steps * speed.step_seconds + self.new_tokens * speed.token_seconds
        return self.read_tokens * speed.read_seconds + decoding


def remaining_training_seconds(plan: Plan, steps_done: int) -> float:
    """The first validation precedes the first step, so a resumed run has already paid for it."""
    first_validation = plan.validation_seconds / max(1, plan.validations) if steps_done else 0.0
    stepping = plan.seconds - plan.overhead_seconds - first_validation
    return plan.overhead_seconds + stepping * max(0.0, 1 - steps_done / plan.steps)


def stage_seconds(
    plan: Plan, settings: Experiment, work: Mapping[str, InferenceWork], steps_done: int = 0
) -> dict[str, float]:
    """The seconds of each stage from `train` on, including the gap before the next one."""
    per_device = plan.tokens_per_second / plan.method.placement.devices
    speed = plan.inference or estimate_inference(per_device, plan.export_bytes)
    gguf = settings.export.gguf
    files = _gguf_bytes(plan, settings)
    testing = work["generate"].seconds(speed) / 2 + settings.export.tokens * speed.read_seconds

    def storing(size: float) -> float:
        upload = size / NETWORK_BYTES_PER_SECOND if settings.storage else 0.0
        return size / _HASHED_BYTES_PER_SECOND + upload

    def comparing(stage: str) -> float:
        """A stage that loads and runs both the trained model and its base."""
        return speed.import_seconds + 2 * speed.load_seconds + work[stage].seconds(speed)

    converting = _CONVERTER_SECONDS + files / _CONVERTED_BYTES_PER_SECOND + storing(files)
    published = plan.export_bytes + files if settings.push.repo else 0
    seconds = {
        "train": remaining_training_seconds(plan, steps_done) + storing(plan.export_bytes),
        "evaluate": comparing("evaluate") + plan.export_bytes / _HASHED_BYTES_PER_SECOND,
        "generate": comparing("generate"),
        "export": speed.import_seconds + (converting + len(gguf) * testing if gguf else 0),
        "report": 0.0,
        "push": published / NETWORK_BYTES_PER_SECOND,
    }
    return {stage: own + BETWEEN_STAGES_SECONDS for stage, own in seconds.items()}


def conversion_disk_bytes(plan: Plan, settings: Experiment) -> int:
    """Disk for the GGUF files, plus the unquantized file that they are made from. An adapter is
    first merged into a whole model."""
    files, lora = _gguf_bytes(plan, settings), settings.model.lora
    copies = 2 if lora and lora.export == "adapter" else 1
    return int(files and files + copies * plan.method.parameters * _BYTES_PER_PARAMETER["f16"])


def _gguf_bytes(plan: Plan, settings: Experiment) -> float:
    return sum(plan.method.parameters * _BYTES_PER_PARAMETER[name] for name in settings.export.gguf)


def with_bill(
    plan: Plan, settings: Experiment, stages: dict[str, float], max_seconds: float
) -> Plan:
    """Add the totals to a plan. `max_seconds` is the total if every answer runs to its limit."""
    total = sum(stages.values())
    low, high = (seconds / plan.seconds for seconds in plan.seconds_range)
    bill = {
        "stages": stages,
        "total_seconds": total,
        "total_dollars": settings.cost.dollars(total),
        "total_seconds_range": (total * low, max_seconds * high),
    }
    return plan.model_copy(update=bill)


def estimate_inference(tokens_per_second: float, export_bytes: int) -> Inference:
    """Estimate inference speed from one device's training throughput. Decoding is host-bound."""
    forward = 1 / tokens_per_second / 2  # a third of the FLOPs; nanochat's d10 measures half
    return Inference(
        load_seconds=export_bytes / 1e9,
        read_seconds=forward,
        step_seconds=0.03,
        token_seconds=forward,
    )
