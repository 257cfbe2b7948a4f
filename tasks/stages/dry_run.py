"""The dry run: measure a few real steps, forecast the rest, and refuse what cannot succeed."""

import logging
import shutil
import time
from functools import partial
from pathlib import Path

from ...training.checkpoints.folder import discard, list_checkpoints
from ...training.engine.assembly import conditions
from ...training.engine.observers import Narrator, named_callback
from ...training.engine.profiling import profile_steps, take_profile
from ...training.errors import Stopped
from ...training.evaluation.inputs import check_inputs
from ...training.files import size_on_disk
from ...training.planning.forecast import (
    forecast,
    refuse_if_unaffordable,
    steps_within_budget,
    timing_seconds,
)
from ...training.planning.wording import in_brief
from ...training.publishing.access import check_push_access
from ...training.recipe import count_steps
from ...training.records import Placement, Profile
from ...training.tracking.trackers import services
from ..launch.dispatch import launch
from ..launch.stop_signals import caught_stop_signals
from ..runs.training import Length, Site, site_of
from ..workspace.job import Job

log = logging.getLogger(__name__)

_STEPS_BEFORE_BUDGET_IS_KNOWN = 1000  # only gives the timed steps a gentle schedule


def run(job: Job) -> None:
    import_seconds = time.monotonic() - job.started
    check_inputs(job.settings)
    check_push_access(job.settings.push)
    services(job.settings.tracking)
    for name in job.settings.train.callbacks:
        named_callback(name)
    launch(job, "dry_run", partial(_dry_run, import_seconds=import_seconds))


def _dry_run(job: Job, placement: Placement, import_seconds: float) -> None:
    with site_of(job, placement) as site:
        # A new price or repository needs a new forecast, but no new measurement.
        path, key = site.folder / "rehearsal.json", conditions(job.settings.hardware, placement)
        known = site.world.follow(path.exists() and Profile.read(path))
        profile = known if known and known.conditions == key else _measure(site, import_seconds)
        if site.world.leads:
            profile.model_copy(update={"conditions": key}).write(path)
            _plan(site, profile)


def _measure(site: Site, import_seconds: float) -> Profile:
    began = time.monotonic()
    engine = site.build_engine()
    loading_seconds = import_seconds + time.monotonic() - began

    recipe, scratch = site.recipe, site.folder / ".rehearsal"
    budgeted = bool(recipe.hours or recipe.dollars)
    total = _STEPS_BEFORE_BUDGET_IS_KNOWN if budgeted else _count(site, engine.method.parameters)
    # These steps are the run's own first ones, unless its schedule is not known yet, it has
    # started already, or the user's callbacks would miss them.
    kept = not (budgeted or recipe.callbacks or list_checkpoints(site.folder))
    if site.world.leads:
        _clear(scratch)
    kept = site.patient.follow(kept)
    steps = profile_steps(total)
    trial = site.new_run(engine, total, [Narrator("Dry run", steps)], None if kept else scratch)
    try:
        with caught_stop_signals() as signals:
            stopped = Stopped("The dry run was stopped. The same command goes on.")
            profile = take_profile(
                trial,
                steps,
                lambda *_: stopped if signals else None,
                timing_seconds(site.job.settings),
                kept,
            )
            if site.world.max([len(signals)])[0]:
                raise stopped
        began = time.monotonic()
        site.export(engine, scratch / "model")
        measured = {
            "startup_seconds": profile.startup_seconds + loading_seconds,
            "export_seconds": time.monotonic() - began,
            "export_bytes": size_on_disk(scratch / "model"),
        }
    finally:
        if site.world.leads:
            _clear(scratch)
    return profile.model_copy(update=measured)


def _clear(scratch: Path) -> None:
    for checkpoint in list_checkpoints(scratch):
        discard(checkpoint)
    shutil.rmtree(scratch, ignore_errors=True)


def _plan(site: Site, profile: Profile) -> None:
    settings, layout = site.job.settings, site.job.layout
    fixed = site.folder / layout.length.name
    if fixed.exists():
        steps = Length.read(fixed).steps
    elif site.recipe.hours or site.recipe.dollars:
        steps = steps_within_budget(settings, profile)
    else:
        steps = _count(site, profile.method.parameters)
    plan = forecast(settings, profile, steps)
    log.info("%s", in_brief(plan))
    for warning in plan.warnings:
        log.warning("%s", warning)
    free_bytes = shutil.disk_usage(site.folder).free + size_on_disk(site.folder)
    refuse_if_unaffordable(plan, settings, free_bytes)
    plan.write(layout.plan)
    Length(steps=steps).write(layout.length)


def _count(site: Site, parameters: int) -> int:
    return count_steps(site.recipe, len(site.examples), int(site.examples.sizes.sum()), parameters)
