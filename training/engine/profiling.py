"""The measurements of a dry run: real steps, the longest batch, a validation and a checkpoint."""

import time
from itertools import pairwise
from statistics import median

import numpy as np

from ..checkpoints.folder import checkpoint_path
from ..disk.files import size_on_disk
from ..errors import Stopped, TransientError
from ..records import Profile, StepRecord
from ..system.memory import peak_memory
from .loop import Run, StopCheck

_MOST_STEPS = 20
_FEWEST_STEPS = 4
_SAMPLES_TO_COUNT = 512
_VALIDATION_PASSES_TO_TIME = 16


def profile_steps(total_steps: int) -> int:
    return min(total_steps, _MOST_STEPS, max(_FEWEST_STEPS, total_steps // 4))


def take_profile(
    run: Run, steps: int, should_stop: StopCheck, least_seconds: float, most_steps: int, kept: bool
) -> Profile:
    """Leaves the run at a checkpoint that training can go on from. The export is the caller's.

    It takes more than `steps`, up to `most_steps`, if those last less than `least_seconds`. If they
    are `kept`, training will read their checkpoint and warm up a second time.
    """
    engine = run.engine
    between = _train(run, steps, should_stop, least_seconds, most_steps)
    done = [step for step in run.state.history.steps if step.tokens]
    # The first steps also compile, and allocate the optimizer's state.
    warming = min(len(done) - 1, 3 if engine.world.device.type == "cuda" else 1)
    usual = median(step.seconds / step.flops for step in done[warming:])
    warm_up = sum(max(0.0, step.seconds - usual * step.flops) for step in done[:warming])
    validation_seconds, validation_warm_up = _time_validation(run)

    _try_longest_batch(run)
    tokens, flops = _work_in_a_pass(run, done)
    save_seconds, read_seconds = _write_and_read_checkpoint(run)
    return Profile(
        method=engine.method,
        steps=done[warming:],
        between_seconds=between,
        startup_seconds=warm_up + validation_warm_up + (read_seconds + warm_up if kept else 0),
        validation_seconds=validation_seconds,
        save_seconds=save_seconds,
        export_seconds=0.0,
        peak_memory_bytes=int(engine.world.max([peak_memory(engine.world.device)])[0]),
        checkpoint_bytes=size_on_disk(checkpoint_path(run.recorder.folder, run.state.step)),
        export_bytes=0,
        samples=len(engine.examples),
        tokens=tokens,
        flops=flops,
    )


def _train(
    run: Run, steps: int, should_stop: StopCheck, least_seconds: float, most_steps: int
) -> float:
    """Returns the usual time from the end of one step to the start of the next."""
    ends: list[tuple[float, float]] = []

    def watch(run: Run) -> Stopped | None:
        if not ends:  # the first step has made the optimizer's state
            run.engine.raise_budget(run.state.step, run.recorder.record)
        ends.append((run.recorder.seconds, run.state.history.steps[-1].seconds))
        return should_stop(run)

    run.train(watch, until=steps)
    usual = median(step.seconds for step in run.state.history.steps)
    wanted = min(run.engine.world.follow(int(least_seconds / usual)), most_steps)
    if wanted > steps:
        run.train(watch, until=wanted)
    gaps = [end - length - before for (before, _), (end, length) in pairwise(ends)]
    return max(0.0, median(gaps)) if len(gaps) > 4 else 0.0  # the few that validate are left out


def _time_validation(run: Run) -> tuple[float, float]:
    """One whole validation, and how much longer the first took, which ran cold."""
    validations = run.state.history.validations
    if not validations:
        return 0.0, 0.0
    first, seconds = validations[0], validations[-1].seconds
    if len(validations) == 1:
        engine = run.engine
        most = _VALIDATION_PASSES_TO_TIME * engine.fitting.limits.tokens * engine.world.size
        again = run.validator.measure(most)
        seconds = min(seconds, again.seconds * first.tokens / again.tokens)
    return seconds, max(0.0, first.seconds - seconds)


def _try_longest_batch(run: Run) -> None:
    """Two full micro-batches a device, as the second must fit beside the first one's gradients."""
    engine, order = run.engine, run.batches.order
    seen = order.first_seen(run.total_steps)
    longest = seen[np.argsort(-engine.examples.sizes[seen], kind="stable")]
    longest = longest[: order.batch_size_at(run.total_steps)]
    room = 2 * engine.fitting.limits.tokens * engine.world.size
    count = np.searchsorted(np.cumsum(engine.examples.sizes[longest]), room, side="right")
    chosen = longest[: max(2 * engine.world.size, int(count))]
    engine.gradients(
        run.state.step,
        lambda limits: engine.loader.prepare(chosen, limits),
        1.0,
        run.recorder.record,
    )


def _write_and_read_checkpoint(run: Run) -> tuple[float, float]:
    """Returns how long a save holds training up, and how long a resume takes to read it."""
    saver, on_gpu = run.checkpointer.saver, run.engine.world.device.type == "cuda"
    began = time.perf_counter()
    saver.save(run.state.model_copy(update={"ends_dry_run": True}), essential=True)
    handed_over = time.perf_counter()
    saver.wait()
    # On a CPU, a write in the background takes its time from training all the same.
    written = time.perf_counter()
    seconds = (handed_over if on_gpu else written) - began
    path = checkpoint_path(saver.folder, run.state.step)
    if damage := saver.damage_of(path):
        raise TransientError(f"{path} did not read back as written: {damage}. Check the disk.")
    run.engine.module.zero_grad()
    saver.load(path)
    return seconds, time.perf_counter() - written


def _work_in_a_pass(run: Run, done: list[StepRecord]) -> tuple[int, float]:
    """Tokens and FLOPs. How long sampled answers are is only known from the steps so far."""
    examples = run.engine.examples
    if not run.engine.settings.recipe.samples_answers:
        return int(examples.sizes.sum()), _flops_in_a_pass(run)
    times = len(examples) / sum(step.samples for step in done)
    return round(times * sum(s.tokens for s in done)), times * sum(s.flops for s in done)


def _flops_in_a_pass(run: Run) -> float:
    """The work for a token, as real steps pack it, times the tokens of a pass."""
    engine = run.engine
    steps = min(run.total_steps, max(1, _SAMPLES_TO_COUNT // engine.settings.recipe.batch_size))
    batches = [
        engine.loader.step(step, steps, run.batches.order, engine.fitting.limits)
        for step in range(1, steps + 1)
    ]
    own = sum(
        micro.batch.flops for batch in batches for micro in batch.micro_batches if micro.sizes
    )
    flops = engine.world.sum([own])[0]
    if steps == run.total_steps:  # the whole run was counted, so scale by its samples
        return flops * len(engine.examples) / sum(batch.samples for batch in batches)
    return flops * float(engine.examples.sizes.sum()) / sum(batch.tokens for batch in batches)
