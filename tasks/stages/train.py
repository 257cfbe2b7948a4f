"""The train stage: go on from the last checkpoint to the end, and export the best weights."""

import logging
import math
import time
from functools import partial

from fournee.training.disk.files import size_on_disk
from fournee.training.display.units import duration
from fournee.training.system.memory import peak_memory

from ...training.checkpoints.folder import discard, list_checkpoints
from ...training.engine.loop import Run
from ...training.errors import CapReached, Paused, Stopped
from ...training.records import Placement, RunSummary
from ...training.settings.experiment import Experiment
from ...training.tracking.trackers import trackers
from ...training.trainer import Trainer
from ..launch.dispatch import launch
from ..preflight.shipping import refuse_unshippable
from ..runs.kept_export import keep, restore
from ..runs.training import Length, OpenRun, open_run
from ..stopping import StopRequest, deferring_stop
from ..workspace.job import Job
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
        if opened.wait_for_leader(
            opened.world.leads and not job.resume and restore(folder, layout)
        ):
            log.info("This run is finished. Its export was still in %s.", folder)
            return
        length = opened.world.follow(opened.fixed_length() or Length.read(layout.length))
        if opened.world.leads:
            opened.fix_length(length)
            dashboards = trackers(
                settings, layout.name, folder.name, opened.tokenizer, layout.state
            )
            callbacks = [*dashboards, *opened.mirror, *settings.train.callbacks]
        trainer = opened.trainer(length.steps, started, callbacks)
        trainer.references.fill(length.steps)  # here a stop need not wait for a step's end
        with deferring_stop() as stop:
            summary = trainer.train(job.resume, _should_stop=partial(_should_stop, settings, stop))
        _export(opened, trainer, summary)


def _should_stop(settings: Experiment, stop: StopRequest, run: Run) -> Stopped | None:
    window, cost = settings.window, settings.cost
    record, seconds = run.state.history.steps[-1], run.recorder.seconds
    where = f"at step {record.step} of {run.total_steps}, which is saved"
    if stop.by:
        return Stopped(f"Stopped by {stop.by.name} {where}. The same command goes on from there.")
    if cost.cap and cost.dollars(seconds + record.seconds) >= cost.cap:
        return CapReached(f"The run reached cost.cap (${cost.cap:g}) {where}. Raise it to go on.")
    over = window.hours and seconds - run.recorder.earlier_seconds >= window.hours * 3600
    if window.passes:
        before = run.batches.order.passes_until(record.step - 1)
        ended = [math.floor(done / window.passes + 1e-9) for done in (before, record.passes)]
        over = over or ended[0] < ended[1]
    return Paused(f"The window ended {where}. The next run goes on from there.") if over else None


def _export(opened: OpenRun, trainer: Trainer, summary: RunSummary) -> None:
    settings, layout, began = opened.job.settings, opened.job.layout, time.monotonic()
    unsaved = settings.checkpoint.every == "never"
    outputs = opened.folder / ".draft-export" if unsaved else layout.model.parent
    opened.export(trainer.engine, outputs / layout.model.name)
    if not trainer.leads:
        return
    seconds = summary.seconds + time.monotonic() - began
    on_disk = size_on_disk(opened.folder) + (0 if unsaved else size_on_disk(layout.model))
    with_export = {
        "seconds": seconds,
        "dollars": summary.dollars + settings.cost.dollars(seconds),
        "disk_bytes": max(summary.disk_bytes, on_disk),
        "peak_memory_bytes": max(summary.peak_memory_bytes, peak_memory(opened.world.device)),
    }
    trainer.history.write(outputs / layout.history.name)
    summary.model_copy(update=with_export).write(outputs / layout.summary.name)
    if unsaved:
        keep(outputs, summary.steps)
        restore(opened.folder, layout)
        for checkpoint in list_checkpoints(opened.folder):
            discard(checkpoint)
    log.info(
        "Trained %d steps in %s, at %.0f tokens/s. Exported step %d.",
        *(summary.steps, duration(seconds), summary.tokens_per_second, summary.exported_step),
    )
