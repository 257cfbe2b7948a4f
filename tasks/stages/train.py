"""The train stage: go on from the last checkpoint to the end, and export the best weights."""

import logging
import math
import signal
import time
from functools import partial

from ...training.checkpoints.folder import discard, list_checkpoints
from ...training.engine.loop import Run, StopCheck
from ...training.engine.observers import Narrator, named_callback
from ...training.errors import Paused, Stopped
from ...training.files import size_on_disk
from ...training.records import Placement, StepRecord
from ...training.settings.experiment import Experiment
from ...training.tracking.trackers import trackers
from ...training.units import duration
from ..launch.dispatch import launch
from ..launch.stop_signals import caught_stop_signals
from ..runs.training import Length, Site, site_of
from ..workspace.job import Job
from .evaluate import evaluate_checkpoint

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    launch(
        job,
        "train",
        partial(_train, import_seconds=time.monotonic() - job.started),
        evaluate_checkpoint,
    )


def _train(job: Job, placement: Placement, import_seconds: float) -> None:
    settings, layout = job.settings, job.layout
    with site_of(job, placement) as site:
        started = time.monotonic() - import_seconds
        length = Length.read(layout.length)
        callbacks = []
        if site.world.leads:
            length.write(site.folder / layout.length.name)
            callbacks = [
                Narrator(),
                *trackers(settings, layout.name, site.folder.name, site.tokenizer, layout.state),
                *site.mirror,
                *map(named_callback, settings.train.callbacks),
            ]
        training = site.new_run(site.build_engine(), length.steps, callbacks)
        training.ledger.started = started
        with caught_stop_signals() as signals:
            training.train(resume=job.resume, should_stop=stop_check(settings, signals, training))
        _export(site, training)


def stop_check(settings: Experiment, signals: list[int], training: Run) -> StopCheck:
    window, cost = settings.window, settings.cost

    def should_stop(record: StepRecord, seconds: float) -> Stopped | None:
        where = f"at step {record.step} of {training.total_steps}, which is saved"
        if signals:
            name = signal.Signals(signals[0]).name
            return Stopped(f"Stopped by {name} {where}. The same command goes on from there.")
        if cost.cap and cost.dollars(seconds + record.seconds) >= cost.cap:
            return Stopped(f"The run reached cost.cap (${cost.cap:g}) {where}. Raise it to go on.")
        spent = seconds - training.ledger.earlier_seconds
        over = window.hours and spent >= window.hours * 3600
        if window.passes:
            before = training.order.passes_until(record.step - 1)
            ended = [math.floor(done / window.passes + 1e-9) for done in (before, record.passes)]
            over = over or ended[0] < ended[1]
        if over:
            return Paused(f"The window ended {where}. The next run goes on from there.")
        return None

    return should_stop


def _export(site: Site, training: Run) -> None:
    settings, layout, began = site.job.settings, site.job.layout, time.monotonic()
    exported_step = training.ledger.restore_best()
    site.export(training.engine, layout.model)
    seconds = training.state.seconds + time.monotonic() - began
    summary = training.summary(exported_step, seconds)
    if not site.world.leads:
        return
    disk_bytes = max(summary.disk_bytes, size_on_disk(site.folder) + size_on_disk(layout.model))
    measured = {"dollars": settings.cost.dollars(seconds), "disk_bytes": disk_bytes}
    training.state.history.write(layout.history)
    summary.model_copy(update=measured).write(layout.summary)
    if settings.checkpoint.every == "never":
        for checkpoint in list_checkpoints(site.folder):
            discard(checkpoint)
    log.info(
        "Trained %d steps in %s, at %.0f tokens/s. Exported step %d.",
        *(summary.steps, duration(seconds), summary.tokens_per_second, exported_step),
    )
