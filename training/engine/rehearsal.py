"""The measurements of a dry run: real steps, the longest batch, a validation and a checkpoint."""

import time
from statistics import median

import numpy as np

from ..checkpoints.folder import checkpoint_path
from ..errors import TransientError
from ..files import size_on_disk
from ..records import Rehearsal
from .loop import Run, StopCheck
from .memory import peak_memory

_MOST_STEPS = 20
_FEWEST_STEPS = 4
_SAMPLES_TO_COUNT = 512


def rehearsal_steps(total_steps: int) -> int:
    return min(total_steps, _MOST_STEPS, max(_FEWEST_STEPS, total_steps // 4))


def rehearse(run: Run, steps: int, should_stop: StopCheck) -> Rehearsal:
    """Leaves the run at a checkpoint that training can go on from. The export is the caller's."""
    engine, ledger = run.engine, run.ledger
    run.train(until=steps, should_stop=should_stop)
    history = run.state.history
    done = [step for step in history.steps if step.tokens]
    # The first steps also compile, and allocate the optimizer's state.
    warming = min(len(done) - 1, 3 if engine.world.device.type == "cuda" else 1)
    usual = median(step.seconds / step.flops for step in done[warming:])
    warm_up = sum(max(0.0, step.seconds - usual * step.flops) for step in done[:warming])

    _try_longest_batch(run)
    save_seconds = _write_and_read_checkpoint(run)
    validations = [validation.seconds for validation in history.validations]
    return Rehearsal(
        method=engine.method,
        steps=done[warming:],
        startup_seconds=warm_up,
        validation_seconds=validations[-1] if validations else 0.0,
        save_seconds=save_seconds,
        export_seconds=0.0,
        peak_memory_bytes=int(engine.world.max([peak_memory(engine.world.device)])[0]),
        checkpoint_bytes=size_on_disk(checkpoint_path(ledger.folder, run.state.step)),
        export_bytes=0,
        samples=len(engine.examples),
        tokens=int(engine.examples.sizes.sum()),
        flops=_flops_in_a_pass(run),
    )


def _try_longest_batch(run: Run) -> None:
    """Two full micro-batches a device, as the second must fit beside the first one's gradients."""
    engine, order = run.engine, run.order
    seen = order.first_seen(run.total_steps)
    longest = seen[np.argsort(-engine.examples.sizes[seen], kind="stable")]
    longest = longest[: order.batch_size_at(run.total_steps)]
    room = 2 * engine.fitting.limits.tokens * engine.world.size
    count = np.searchsorted(np.cumsum(engine.examples.sizes[longest]), room, side="right")
    chosen = longest[: max(2 * engine.world.size, int(count))]
    engine.gradients(
        run.state.step, lambda limits: engine.loader.prepare(chosen, limits), 1.0, run.ledger.record
    )


def _write_and_read_checkpoint(run: Run) -> float:
    """Returns how long a save holds training up."""
    ledger, on_gpu = run.ledger, run.engine.world.device.type == "cuda"
    began = time.perf_counter()
    ledger.saver.save(run.state, essential=True)
    handed_over = time.perf_counter()
    ledger.saver.wait()
    # On a CPU, a write in the background takes its time from training all the same.
    seconds = (handed_over if on_gpu else time.perf_counter()) - began
    path = checkpoint_path(ledger.folder, run.state.step)
    if damage := ledger.saver.damage_of(path):
        raise TransientError(f"{path} did not read back as written: {damage}. Check the disk.")
    run.engine.objective.zero_grad()
    ledger.saver.load(path)
    return seconds


def _flops_in_a_pass(run: Run) -> float:
    """The work for a token, as real steps pack it, times the tokens of a pass."""
    engine = run.engine
    steps = min(run.total_steps, max(1, _SAMPLES_TO_COUNT // run.recipe.batch_size))
    batches = [
        engine.loader.step(step, steps, run.order, engine.fitting.limits)
        for step in range(1, steps + 1)
    ]
    own = sum(
        micro.batch.flops for batch in batches for micro in batch.micro_batches if micro.sizes
    )
    flops = engine.world.sum([own])[0]
    if steps == run.total_steps:  # the whole run was counted, so scale by its samples
        return flops * len(engine.examples) / sum(batch.samples for batch in batches)
    return flops * float(engine.examples.sizes.sum()) / sum(batch.tokens for batch in batches)
