"""The dry run: time a few real steps, choose the lr, forecast, and refuse what cannot succeed."""

import logging
import math
import os
import shutil
import time
from functools import partial
from pathlib import Path

import torch

from ...training.batching.order import count_steps
from ...training.callbacks import as_callback
from ...training.checkpoints.folder import discard, list_checkpoints
from ...training.disk.files import size_on_disk
from ...training.errors import Stopped
from ...training.loop.memory import conditions
from ...training.loop.profiling import profile_steps, take_profile
from ...training.loop.progress import ProgressLogger
from ...training.planning.forecast import (
    forecast,
    refuse_if_unaffordable,
    steps_within_budget,
    timing_seconds,
)
from ...training.planning.formatting import summary_line
from ...training.planning.lr_search import explain_fixed_lr
from ...training.planning.plan import Plan
from ...training.publishing.access import check_push_access
from ...training.records import LrTrial, Placement, Profile
from ...training.system.memory import peak_memory
from ...training.tracking.trackers import services
from ..evaluation.held_out import check_evaluation
from ..launch.dispatch import launch
from ..preflight.later_stages import refuse_too_large, try_export, with_stage_footprints
from ..preflight.shipping import refuse_unshippable
from ..runs.bill import billed
from ..runs.default_lr import run_trials, search_of
from ..runs.inheritance import refuse_nothing_added, tell_schedule
from ..runs.training import Length, OpenRun, open_run
from ..stopping import deferring_stop
from ..workspace.bookkeeping.spending import read_spending
from ..workspace.job import Job
from ..workspace.results.store import has_trained_model

log = logging.getLogger(__name__)

_PROFILE, _SCRATCH = "rehearsal.json", ".rehearsal"
_HOST = torch.device("cpu")
_STEPS_BEFORE_BUDGET_IS_KNOWN = 1000  # only gives the timed steps a gentle schedule


def run(job: Job) -> None:
    import_seconds = time.monotonic() - job.started
    check_evaluation(job)
    if "RANK" not in os.environ:  # a compute node may have no network; its launcher has checked
        check_push_access(job.settings.push)
    refuse_unshippable(job)
    services(job.settings.tracking)
    for name in job.settings.train.callbacks:
        as_callback(name)
    launch(job, "dry_run", partial(_dry_run, import_seconds=import_seconds))


def _dry_run(job: Job, placement: Placement, import_seconds: float) -> None:
    refuse_too_large(job, placement)
    with open_run(job, placement) as opened:
        # A new price or repository needs a new forecast, but no new measurement.
        path, key = opened.folder / _PROFILE, conditions(job.settings.hardware, placement)
        known = opened.world.broadcast(Profile.cached(path))
        trials = known.lr_trials if known else []
        if not known or known.conditions != key:
            known = _measure(opened, import_seconds, has_trials=bool(trials))
        profile = known.model_copy(update={"conditions": key, "lr_trials": trials})
        if is_main := opened.world.is_main:
            profile.write(path)
        steps = opened.patient.broadcast(is_main and _count_steps(opened, profile))
        profile = _choose_lr(opened, profile, steps)
        if is_main:
            profile.write(path)
            _plan(opened, profile, steps)


def _measure(opened: OpenRun, import_seconds: float, has_trials: bool) -> Profile:
    started, recipe = time.monotonic() - import_seconds, opened.recipe
    budgeted, scratch = bool(recipe.hours or recipe.dollars), opened.folder / _SCRATCH
    engine = opened.engine(_STEPS_BEFORE_BUDGET_IS_KNOWN if budgeted else None, extends=False)
    loading_seconds = time.monotonic() - started

    # These steps are the run's own first ones, unless its schedule is not known yet, it has
    # started already, or the user's callbacks would miss them.
    begun = list_checkpoints(opened.folder) or has_trained_model(opened.job.layout)
    search = search_of(opened, engine.method, engine.total_steps)
    searching = bool(search and (search.next_lr([]) or has_trials))
    kept = not (budgeted or searching or recipe.callbacks or begun)
    if opened.world.is_main:
        _clear(scratch)
    kept = opened.patient.broadcast(kept)
    steps = profile_steps(engine.total_steps, brief=searching and not budgeted)
    min_seconds, max_steps = timing_seconds(opened.job.settings), engine.total_steps - 1
    if engine.references.splits:  # only what these steps meet is scored before the bill is known
        max_steps = min(max_steps, 3 * steps if min_seconds else steps)
    engine.references.fill(max(steps, max_steps))
    reference_seconds = engine.references.seconds_left()
    run = opened.run(engine, opened.folder if kept else scratch, [ProgressLogger("Dry run", steps)])
    try:
        with deferring_stop() as stop:
            stopped = Stopped("The dry run was stopped. The same command resumes.")
            profile = take_profile(
                run,
                steps,
                lambda _: stopped if stop.by else None,
                min_seconds,
                max_steps,
                kept,
            )
            if opened.world.max([stop.requested])[0]:
                raise stopped
        began = time.monotonic()
        opened.export(engine, scratch / "model")
        exporting_bytes = peak_memory(opened.world.device)
        measured: dict[str, object] = {
            "peak_memory_bytes": max(profile.peak_memory_bytes, exporting_bytes),
            "startup_seconds": profile.startup_seconds + loading_seconds,
            "reference_seconds": reference_seconds,
            "export_seconds": time.monotonic() - began,
            "export_bytes": size_on_disk(scratch / "model"),
        }
        on_host = opened.world.sum([peak_memory(_HOST)])[0] / opened.placement.nodes
        del engine, run  # their memory is for the export, which is tried as it will be used
        if opened.world.is_main:
            speed = try_export(opened.job, scratch / "model", opened.tokenizer)
            measured["inference"] = speed.model_copy(update={"import_seconds": import_seconds})
        if opened.world.device != _HOST:
            measured["host_memory_bytes"] = int(max(on_host, peak_memory(_HOST)))
    finally:
        if opened.world.is_main:
            _clear(scratch)
    return profile.model_copy(update=measured)


def _clear(scratch: Path) -> None:
    for checkpoint in list_checkpoints(scratch):
        discard(checkpoint)
    shutil.rmtree(scratch, ignore_errors=True)


def _choose_lr(opened: OpenRun, profile: Profile, steps: int) -> Profile:
    """Run the trials that are still due, if the run can be afforded with them."""
    if not (search := search_of(opened, profile.method, steps)):
        return _with_lr(profile, opened.recipe.lr)
    trials, scratch = profile.lr_trials, opened.folder / _SCRATCH

    def keep(trials: list[LrTrial]) -> None:
        if opened.world.is_main:
            profile.model_copy(update={"lr_trials": trials}).write(opened.folder / _PROFILE)

    if search.next_lr(trials):
        if opened.world.is_main:
            plan = billed(opened.job, forecast(opened.job.settings, profile, steps))
            seconds = search.max_seconds(trials, plan.training_seconds / steps)
            _refuse_if_unaffordable(opened, plan, seconds + profile.startup_seconds)
            _clear(scratch)
        opened.patient.barrier()
        try:
            trials = run_trials(opened, search, trials, scratch, keep)
        finally:
            if opened.world.is_main:
                _clear(scratch)
    return _with_lr(profile.model_copy(update={"lr_trials": trials}), search.best_lr(trials))


def _with_lr(profile: Profile, lr: float) -> Profile:
    return profile.model_copy(update={"method": profile.method.model_copy(update={"lr": lr})})


def _count_steps(opened: OpenRun, profile: Profile) -> int:
    recipe = opened.recipe
    if fixed := opened.fixed_length():
        steps = fixed.steps
    elif recipe.hours or recipe.dollars:
        steps = steps_within_budget(opened.job.settings, profile)
    else:
        steps = count_steps(recipe, profile.samples, profile.tokens, profile.method.parameters)
    refuse_nothing_added(recipe, steps)
    return steps


def _plan(opened: OpenRun, profile: Profile, steps: int) -> None:
    settings, layout, lr = opened.job.settings, opened.job.layout, profile.method.lr
    tell_schedule(opened.recipe, steps)
    plan = with_stage_footprints(opened.job, billed(opened.job, forecast(settings, profile, steps)))
    if search := search_of(opened, profile.method, steps):
        trials = profile.lr_trials
        seconds = sum(trial.seconds for trial in trials)
        found = {"lr_trials": trials, "lr_search_seconds": seconds}
        plan = plan.model_copy(update=found | {"lr_reason": search.explain(trials)})
        log.info("The learning rate is %g, %s.", lr, plan.lr_reason)
    else:
        reason = explain_fixed_lr(settings.train, opened.setup.algorithm)
        plan = plan.model_copy(update={"lr_reason": reason})
    log.info("%s", summary_line(plan))
    if opened.fixed_length() and plan.dollars > (opened.recipe.dollars or math.inf):
        log.warning(
            "The %d steps with which the run started cost more than train.dollars at this price. "
            "It will end sooner, inside its budget.",
            steps,
        )
    for warning in plan.warnings:
        log.warning("%s", warning)
    _refuse_if_unaffordable(opened, plan)
    plan.write(layout.plan)
    Length(steps=steps, lr=lr if search else None).write(layout.length)


def _refuse_if_unaffordable(opened: OpenRun, plan: Plan, search_seconds: float = 0.0) -> None:
    free_bytes = shutil.disk_usage(opened.folder).free + size_on_disk(opened.folder)
    spent = read_spending(opened.job.layout).total
    refuse_if_unaffordable(plan, opened.job.settings, free_bytes, spent, search_seconds)
