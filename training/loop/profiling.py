"""The measurements of a dry run: real steps, the largest batch, a validation and a checkpoint."""

import time
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np
import torch

from ..batching.loader import StepBatch
from ..batching.micro_batches import MicroBatchLimits
from ..checkpoints.folder import checkpoint_path
from ..disk.files import size_on_disk
from ..errors import Stopped, TransientError
from ..forward.image_features import caching_seconds
from ..forward.language_model import LanguageModelWithLoss
from ..planning.placement import EFFICIENT_TOKENS, USABLE_SHARE
from ..records import OnEvent, Profile, StepRecord
from ..system.memory import peak_memory, usable_gpu_memory
from .engine import Engine
from .run import Run, StopCheck

_MAX_STEPS = 20
_MIN_STEPS = 4
_SAMPLES_TO_COUNT = 512
_BUDGET_TRIALS = 3
_EXAMPLES_TO_FILL_FROM = 2**16
_VALIDATION_PASSES_TO_TIME = 16
_STEPS_TO_SEARCH = 4096  # for the largest one


def profile_steps(total_steps: int, brief: bool = False) -> int:
    """`brief` is for steps that training cannot keep."""
    return min(
        total_steps, _MAX_STEPS // 2 if brief else _MAX_STEPS, max(_MIN_STEPS, total_steps // 4)
    )


def take_profile(
    run: Run, steps: int, should_stop: StopCheck, min_seconds: float, max_steps: int, kept: bool
) -> Profile:
    """Leaves the run at a checkpoint that training can resume from. The export is the caller's.

    It takes more than `steps`, up to `max_steps`, if those last less than `min_seconds`. If they
    are `kept`, training will read their checkpoint and warm up a second time.
    """
    engine = run.engine
    between, caching = _train(run, steps, should_stop, min_seconds, max_steps)
    done = [
        step.model_copy(update={"seconds": step.seconds - caching.get(step.step, 0.0)})
        for step in run.state.history.steps
        if step.tokens
    ]
    # The first steps also compile, and allocate the optimizer's state.
    warming = min(len(done) - 1, 3 if engine.world.device.type == "cuda" else 1)
    typical = median(step.seconds / step.flops for step in done[warming:])
    warm_up = sum(max(0.0, step.seconds - typical * step.flops) for step in done[:warming])
    validation_seconds, validation_warm_up = _time_validation(run)
    once = warm_up + validation_warm_up + _caching_of_all_images(run, sum(caching.values()))

    _try_largest_batch(run)
    tokens, flops = _work_per_epoch(run, done)
    save_seconds, read_seconds = _write_and_read_checkpoint(run)
    return Profile(
        method=engine.method,
        steps=done[warming:],
        between_seconds=between,
        startup_seconds=once + (read_seconds + warm_up if kept else 0),
        validation_seconds=validation_seconds,
        save_seconds=save_seconds,
        export_seconds=0.0,
        peak_memory_bytes=int(engine.world.max([peak_memory(engine.world.device)])[0]),
        checkpoint_bytes=size_on_disk(checkpoint_path(run.folder, run.state.step)),
        export_bytes=0,
        samples=len(engine.setup.examples),
        tokens=tokens,
        flops=flops,
    )


def raise_token_budget(engine: Engine, step: int, on_event: OnEvent) -> None:
    """On a GPU, fill the memory that the estimate left idle, by measuring full micro-batches.

    Every device must call this together, once an update has made the optimizer's state.
    """
    world, sizer, device = engine.world, engine.sizer, engine.world.device
    is_fixed = engine.setup.settings.hardware.micro_batch_tokens
    if device.type != "cuda" or is_fixed or not isinstance(engine.module, LanguageModelWithLoss):
        return
    for trial in range(_BUDGET_TRIALS):
        before = sizer.limits
        torch.cuda.reset_peak_memory_stats(device)
        batch = engine.gradients(step, partial(_full_micro_batches, engine), on_event).batch
        peak, resting = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
        held = max(micro.batch.tokens for micro in batch.micro_batches)
        # All transient memory is attributed to the tokens, so this errs on the safe side.
        room = USABLE_SHARE * usable_gpu_memory(device) - resting
        fit = min(held * room / max(1, peak - resting), EFFICIENT_TOKENS.stop)
        tokens = int(-world.max([-fit])[0])
        last = trial == _BUDGET_TRIALS - 1  # it only tries the budget that the others found
        if last or sizer.limits != before or tokens < 1.02 * before.tokens:
            return
        sizer.widen(tokens)


def _full_micro_batches(engine: Engine, limits: MicroBatchLimits) -> StepBatch:
    """Two a device, as the second must fit beside the first one's gradients."""
    sizes = engine.setup.examples.sizes[:_EXAMPLES_TO_FILL_FROM]
    fitting = np.flatnonzero(sizes <= max(limits.tokens, sizes.min()))
    count = np.searchsorted(np.cumsum(sizes[fitting]), 1.9 * limits.tokens * engine.world.size)
    return engine.worst_case(fitting[: max(1, int(count))], limits)


def _train(
    run: Run, steps: int, should_stop: StopCheck, min_seconds: float, max_steps: int
) -> tuple[float, dict[int, float]]:
    """Returns the typical time from the end of one step to the start of the next, and by step the
    time that went into caching new images."""
    ends: list[tuple[float, float]] = []
    caching: dict[int, float] = {}
    before = caching_seconds()

    def watch(run: Run) -> Stopped | None:
        nonlocal before
        caching[run.state.step] = caching_seconds() - before
        if not ends:  # the first step has made the optimizer's state
            raise_token_budget(run.engine, run.state.step, run.recorder.record)
            _forget_unreachable_peak(run)
        ends.append((run.recorder.seconds, run.state.history.steps[-1].seconds))
        before = caching_seconds()
        return should_stop(run)

    run.train(watch, until=steps)
    typical = median(step.seconds for step in run.state.history.steps)
    wanted = min(run.engine.world.broadcast(int(min_seconds / typical)), max_steps)
    if wanted > steps:
        run.train(watch, until=wanted)
    gaps = [end - length - last for (last, _), (end, length) in pairwise(ends)]
    between = max(0.0, median(gaps)) if len(gaps) > 4 else 0.0  # leaves out the few that validate
    return between, caching


def _caching_of_all_images(run: Run, seconds_so_far: float) -> float:
    """A frozen tower encodes each image once, and so not as often as the first steps suggest."""
    if not (groups := run.engine.setup.examples.by_image):
        return 0.0
    seen, every = (
        np.count_nonzero(np.unique(groups.of_example[run.order.first_seen(step)]) < 0)
        for step in (run.state.step, run.total_steps)
    )
    return float(seconds_so_far * every / max(1, seen))


def _forget_unreachable_peak(run: Run) -> None:
    """Where no step fills a micro-batch, the peak of the budget's trials is not the run's."""
    engine, world = run.engine, run.engine.world
    if world.device.type != "cuda" or engine.setup.recipe.samples_answers:
        return
    if not _fills_micro_batches(engine, _largest_batch(run)):
        torch.cuda.reset_peak_memory_stats(world.device)


def _time_validation(run: Run) -> tuple[float, float]:
    """One whole validation, and how much longer the first took, which ran cold."""
    validations = run.state.history.validations
    if not validations:
        return 0.0, 0.0
    first, seconds = validations[0], validations[-1].seconds
    if len(validations) == 1:
        engine = run.engine
        most = _VALIDATION_PASSES_TO_TIME * engine.sizer.limits.tokens * engine.world.size
        again = run.validator.measure(most)
        seconds = min(seconds, again.seconds * first.tokens / again.tokens)
    return seconds, max(0.0, first.seconds - seconds)


def _largest_batch(run: Run) -> np.ndarray:
    """The examples that need the most memory, longest first.

    Where a step fills a micro-batch, those are the longest that the run meets. Otherwise they never
    come together, and the run's largest step is taken, with the longest example in it.
    """
    examples, order, last = run.engine.setup.examples, run.order, run.total_steps

    def longest_first(indices: np.ndarray) -> np.ndarray:
        return indices[np.argsort(-examples.sizes[indices], kind="stable")]

    def cost(indices: np.ndarray) -> tuple[int, int]:
        """Questions on one image share its tokens."""
        images = np.unique(examples.by_image.of_example[indices]) if examples.by_image else ()
        return len(images), examples.sizes[indices].sum()

    longest = longest_first(order.first_seen(last))[: order.batch_size_at(last)]
    if last > _STEPS_TO_SEARCH:
        return longest
    step = longest_first(max((order.draws(n + 1)[1] for n in range(last)), key=cost))
    if _fills_micro_batches(run.engine, step):
        return longest
    return (
        step
        if examples.sizes[step[0]] == examples.sizes[longest[0]]
        else np.append(longest[0], step[1:])
    )


def _fills_micro_batches(engine: Engine, indices: np.ndarray) -> bool:
    tokens = engine.setup.examples.sizes[indices].sum()
    return tokens >= engine.sizer.limits.tokens * engine.world.size


def _try_largest_batch(run: Run) -> None:
    """Two full micro-batches a device, as the second must fit beside the first one's gradients."""
    engine, longest = run.engine, _largest_batch(run)
    room = 2 * engine.sizer.limits.tokens * engine.world.size
    count = np.searchsorted(np.cumsum(engine.setup.examples.sizes[longest]), room, side="right")
    chosen = longest[: max(2 * engine.world.size, int(count))]
    engine.gradients(run.state.step, partial(engine.worst_case, chosen), run.recorder.record)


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


def _work_per_epoch(run: Run, done: list[StepRecord]) -> tuple[int, float]:
    """Tokens and FLOPs. How long sampled answers are is only known from the steps so far."""
    examples = run.engine.setup.examples
    if not run.engine.setup.recipe.samples_answers:
        return int(examples.sizes.sum()), _flops_per_epoch(run)
    times = len(examples) / sum(step.samples for step in done)
    return round(times * sum(s.tokens for s in done)), times * sum(s.flops for s in done)


def _flops_per_epoch(run: Run) -> float:
    """The work for a token, as real steps pack it, times the tokens of an epoch."""
    engine = run.engine
    steps = min(run.total_steps, max(1, _SAMPLES_TO_COUNT // engine.setup.recipe.batch_size))
    batches = [
        engine.loader.step(step, steps, run.order, engine.sizer.limits)
        for step in range(1, steps + 1)
    ]
    own = sum(
        micro.batch.flops for batch in batches for micro in batch.micro_batches if micro.sizes
    )
    flops = engine.world.sum([own])[0]
    if steps == run.total_steps:  # the whole run was counted, so scale by its samples
        return flops * len(engine.setup.examples) / sum(batch.samples for batch in batches)
    return flops * float(engine.setup.examples.sizes.sum()) / sum(batch.tokens for batch in batches)
