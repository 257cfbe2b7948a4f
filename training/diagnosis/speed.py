"""Diagnoses of throughput and memory."""

from ..display.units import duration
from ..planning.advice import OVERHEAD_SHARE, cheap_validation_interval
from .past_run import Diagnosis, PastRun

_MIN_UTILIZATION = 0.7
_MIN_WAIT_SECONDS = 1  # less than this in a whole run is a hiccup
_DEFAULT_VALIDATIONS = 6  # the default: at the start, and after each fifth of the run
_LONG_VALIDATION_SECONDS = 10
_MIN_MFU = 0.2  # about half of what one GPU reaches alone


def slow_loader(run: PastRun) -> Diagnosis | None:
    steps = run.history.steps[1:]  # the first batch cannot be prefetched
    total, waited = sum(s.seconds for s in steps), sum(s.wait_seconds for s in steps)
    if len(steps) < 3 or waited <= max((1 - _MIN_UTILIZATION) * total, _MIN_WAIT_SECONDS):
        return None
    workers = run.settings.hardware.workers
    # With enough workers, loading a batch overlaps with the step before it.
    preparing = total * workers if workers else waited
    needed = min(16, max(2, 2 * workers, int(preparing / max(total - waited, 1e-9)) + 1))
    return Diagnosis(
        kind="slow_loader",
        problem="Data loading is too slow: the device waits for it",
        evidence=f"The device was busy {1 - waited / total:.0%} of the time: it waited "
        f"{duration(waited)} of {duration(total)} for batches, with {workers} loader worker(s).",
        remedy=f"Prepare batches with {max(needed, workers + 1)} workers.",
        command=run.command("hardware.workers", max(needed, workers + 1)),
    )


def frequent_validation(run: PastRun) -> Diagnosis | None:
    validations = run.history.validations
    validating = sum(record.seconds for record in validations)
    training = sum(step.seconds for step in run.history.steps)
    share = validating / (training + validating)
    steps, many = run.history.steps[-1].step, len(validations) > _DEFAULT_VALIDATIONS
    # It takes twice what a plan warns of to be worth another run, unless the cause is plain.
    allowed = OVERHEAD_SHARE * (1 if many and len(validations) > steps / 3 else 2)
    if share <= allowed or len(validations) <= 2:
        return None
    if not many and validating < _LONG_VALIDATION_SECONDS:
        return None
    each = validating / len(validations)
    if interval := cheap_validation_interval(steps, training, each):
        remedy = f"Validate every {interval} steps."
        command = run.command("validation.every", interval)
    elif many:
        remedy = "Validate only at the start and at the end."
        command = run.command("validation.every", "100%")
    else:
        tokens = max(1, int(validations[-1].tokens * training / 10 / validating))
        remedy = f"Validate on {tokens:,} tokens."
        command = run.command("validation.tokens", tokens)
    return Diagnosis(
        kind="frequent_validation",
        problem="Evaluation is too frequent: validation takes much of the run",
        evidence=f"{len(validations)} validations took {duration(validating)}, against "
        f"{duration(training)} of training: {share:.0%} of the two.",
        remedy=remedy,
        command=command,
    )


def out_of_memory(run: PastRun) -> Diagnosis | None:
    events = [event for event in run.history.events if event.kind == "out_of_memory"]
    if not events:
        return None
    hardware, placement = run.settings.hardware, run.method.placement
    tokens = run.method.micro_batch_tokens
    if events[-1].level != "error":
        remedy = f"Start from micro-batches of {tokens:,} tokens, which fitted."
        command = run.command("hardware.micro_batch_tokens", tokens)
        if hardware.micro_batch_tokens == tokens:
            remedy = "Recompute activations from the start."
            command = run.command("hardware.activation_checkpointing", "on")
    elif hardware.activation_checkpointing == "off":
        remedy = "Allow activation checkpointing."
        command = run.command("hardware.activation_checkpointing", "auto")
    elif placement.shard_size < placement.devices:
        remedy, command = "Shard over all devices.", run.command("hardware.strategy", "full")
    elif not (run.settings.model.lora or run.settings.model.from_scratch):
        remedy, command = "Train a LoRA adapter.", run.command("model.lora", "{}")
    else:
        length = max(2, run.settings.data.max_length // 2)
        # A model that learns from answers that were cut short does not learn to stop.
        remedy = f"Allow {length:,} tokens a sample, and drop longer chats."
        command = f"{run.command('data.max_length', length)} --set data.too_long=drop"
    return Diagnosis(
        kind="out_of_memory",
        problem="The device ran out of memory",
        evidence=f"{len(events)} time(s), last at step {events[-1].step}: {events[-1].message}",
        remedy=remedy,
        command=command,
    )


def poor_scaling(run: PastRun) -> Diagnosis | None:
    placement, peak, steps = run.method.placement, run.method.peak_flops, run.history.steps[1:]
    if placement.devices == 1 or placement.device == "cpu" or not peak or not steps:
        return None
    mfu = sum(step.flops for step in steps) / sum(step.seconds for step in steps) / peak
    if mfu >= _MIN_MFU:
        return None
    hardware = run.settings.hardware
    if placement.strategy != "ddp" and hardware.strategy != "auto":
        remedy = "Let the strategy be chosen: it takes DDP if that fits."
        command = run.command("hardware.strategy", "auto")
    elif placement.strategy != "ddp" and hardware.preset != "speed":
        remedy, command = "Take DDP if it fits.", run.command("hardware.preset", "speed")
    else:
        key = "batch_tokens" if run.settings.train.batch_tokens else "batch_size"
        batch = 2 * (run.settings.train.batch_tokens or run.train.batch_size)
        remedy = "Double the batch, so that the devices compute for longer between gradient syncs."
        command = run.command(f"train.{key}", batch)
    each = sum(step.tokens for step in steps) // len(steps) // placement.devices
    return Diagnosis(
        kind="poor_scaling",
        problem="More devices are no faster: they mostly wait for each other",
        evidence=f"{placement.devices} devices with {placement.strategy} reach {mfu:.0%} MFU, on "
        f"{each:,} tokens each a step.",
        remedy=remedy,
        command=command,
    )
