"""The train stage: train from the last checkpoint to the end, and export the best weights."""

import logging
import math
import time
from functools import partial

from ...training.callbacks import as_callback
from ...training.checkpoints.folder import discard, list_checkpoints
from ...training.disk.files import size_on_disk
from ...training.display.units import duration
from ...training.errors import CapReached, Paused, Stopped
from ...training.loop.progress import ProgressLogger
from ...training.loop.run import Run
from ...training.records import Placement, RunSummary
from ...training.settings.experiment import Experiment
from ...training.system.memory import peak_memory
from ...training.tracking.trackers import trackers
from ..launch.dispatch import launch
from ..preflight.shipping import refuse_unshippable
from ..runs.pacing import budget_of, forecast_of
from ..runs.training import Length, OpenRun, open_run
from ..stopping import StopRequest, deferring_stop
from ..workspace.job import Job
from ..workspace.results.outputs import Outputs
from .evaluate import evaluate_checkpoint

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    refuse_unshippable(job)
    launch(
        job,
        "train",
        partial(_train, import_seconds=time.monotonic() - job.started),
        evaluate_checkpoint,
    )


def _train(job: Job, placement: Placement, import_seconds: float) -> None:
    settings, layout = job.settings, job.layout
    with open_run(job, placement) as opened:
        started = time.monotonic() - import_seconds
        folder, callbacks = opened.folder, []
        length = opened.world.broadcast(opened.fixed_length() or Length.read(layout.length))
        opened.use_lr(opened.chosen_lr or length.lr)
        if opened.world.is_main:
            opened.fix_length(length.model_copy(update={"lr": opened.chosen_lr}))
            dashboards = trackers(
                settings, layout.name, folder.name, opened.tokenizer, layout.state
            )
            own = map(as_callback, settings.train.callbacks)
            callbacks = [ProgressLogger(), *dashboards, *opened.mirror, *own]
            if rate := opened.recipe.word_dropout:
                log.info("Repeats leave out %g%% of the words (train.word_dropout).", 100 * rate)
        engine = opened.engine(length.steps)
        engine.references.fill(length.steps)  # here a stop need not wait for a step's end
        forecast = opened.world.broadcast(opened.world.is_main and forecast_of(layout, folder))
        pacing = {"forecast": forecast, "budget": budget_of(settings), "started": started}
        run = opened.run(engine, folder, callbacks, **pacing)
        with deferring_stop() as stop:
            summary = run.complete(partial(_should_stop, settings, stop), job.resume)
        _export(opened, run, summary)


def _should_stop(settings: Experiment, stop: StopRequest, run: Run) -> Stopped | None:
    window, cost = settings.window, settings.cost
    record, seconds = run.state.history.steps[-1], run.recorder.seconds
    where = f"at step {record.step} of {run.total_steps}, which is saved"
    if stop.by:
        return Stopped(f"Stopped by {stop.by.name} {where}. The same command resumes from there.")
    if cost.cap and cost.dollars(seconds + record.seconds) >= cost.cap:
        return CapReached(f"The run reached cost.cap (${cost.cap:g}) {where}. Raise it to resume.")
    over = window.hours and seconds - run.recorder.earlier_seconds >= window.hours * 3600
    if window.passes:
        before = run.order.epochs_until(record.step - 1)
        ended = [math.floor(done / window.passes + 1e-9) for done in (before, record.passes)]
        over = over or ended[0] < ended[1]
    return Paused(f"The window ended {where}. The next run resumes from there.") if over else None


def _export(opened: OpenRun, run: Run, summary: RunSummary) -> None:
    settings, layout, began = opened.job.settings, opened.job.layout, time.monotonic()
    opened.export(run.engine, layout.model)
    if not opened.world.is_main:
        return
    seconds = summary.seconds + time.monotonic() - began
    on_disk = size_on_disk(opened.folder) + size_on_disk(layout.model)
    with_export = {
        "seconds": seconds,
        "dollars": summary.dollars + settings.cost.dollars(seconds),
        "disk_bytes": max(summary.disk_bytes, on_disk),
        "peak_memory_bytes": max(summary.peak_memory_bytes, peak_memory(opened.world.device)),
    }
    run.state.history.write(layout.history)
    summary.model_copy(update=with_export).write(layout.summary)
    if settings.checkpoint.every == "never":
        Outputs(layout).save("train")  # before the only other copy goes
        for checkpoint in list_checkpoints(opened.folder):
            discard(checkpoint)
    log.info(
        "Trained %d steps in %s, at %.0f tokens/s. Exported step %d.",
        *(summary.steps, duration(seconds), summary.tokens_per_second, summary.exported_step),
    )
