"""A search over settings. Each trial is an ordinary experiment, through the ordinary pipeline."""

import logging
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import optuna

from ..tasks.commands.sweep_design import Design, claim
from ..tasks.config.params import Params, load_experiment
from ..tasks.runs.past_runs import read_answers, read_run, run_folder
from ..tasks.workspace.layout import Layout
from ..tasks.workspace.resolved import load_job
from ..training.diagnosis.past_run import PastRun
from ..training.diagnosis.ranking import not_beaten
from ..training.diagnosis.sweep_results import SweepResults, SweepTrial
from ..training.disk.files import write_atomically
from ..training.errors import DivergedError, Paused, UserError
from ..training.loop.journal import read_journal
from ..training.planning.plan import Plan
from ..training.reporting.sweep import sweep_page
from ..training.settings.experiment import Experiment
from ..training.settings.interval import Interval
from ..training.system.locks import file_lock
from .finish import finishing
from .pipeline import run_experiment
from .server import prefect_server
from .sweep_study import FINISHED_BEFORE_STOPPING, Study

log = logging.getLogger(__name__)

# How far a trial gets before it is judged. Earlier, a low lr's slow start would count against
# it; and by default a validation falls here.
_JUDGED_AT = 0.4
_TOO_LATE = 0.7  # stopping after this saves less than the pause costs
_MARKS = 20  # trials of any length are compared at twentieths of their way


@dataclass(frozen=True)
class Sweep:
    root: Path
    name: str
    design: Design
    trials: int
    stop_early: bool

    @property
    def folder(self) -> Path:
        return self.root / "sweeps" / self.name

    @property
    def page(self) -> Path:
        return self.folder / "sweep.html"


@finishing()
def run_sweep(sweep: Sweep) -> SweepResults:
    """Run the trials that are still to do. The results are written after each."""
    waiting = f"Another process runs the sweep {sweep.name}. Waiting for it."
    claim(sweep.folder, sweep.name, sweep.design)
    with file_lock(sweep.folder / ".lock", waiting):
        study = Study(sweep.folder, sweep.design)
        if len(study.done()) < sweep.trials:
            _as_flow(sweep.name, partial(_search, sweep, study))
        return _write_results(sweep, study)


def _as_flow(name: str, work: Callable[[], None]) -> None:
    """Each trial's flow shows in Prefect as a child of this one."""
    with prefect_server():
        from prefect import flow

        @flow(name="fournee-sweep", flow_run_name=name, persist_result=False)
        def search() -> None:
            work()

        search()


def _search(sweep: Sweep, study: Study) -> None:
    while len(done := study.done()) < sweep.trials:
        trial, values = study.next()
        shown = ", ".join(f"{key}={value}" for key, value in values.items())
        log.info("Trial %d of %d: %s", trial.number + 1, sweep.trials, shown)
        repeated = next((earlier for earlier in done if earlier.values == values), None)
        study.tell(trial, repeated or _try(sweep, trial, values, done))
        _write_results(sweep, study)


def _try(
    sweep: Sweep, trial: optuna.Trial, values: dict[str, str], done: list[SweepTrial]
) -> SweepTrial:
    name, design = f"{sweep.name}-{trial.number + 1}", sweep.design
    overrides = design.overrides_for(values)
    try:
        load_experiment(sweep.root, design.experiment, overrides)
    except UserError as error:  # values that are each valid may not go together
        return SweepTrial(experiment=name, values=values, state="failed", reason=str(error))
    finished = sum(earlier.state == "finished" for earlier in done)
    judged = sweep.stop_early and design.objective == "validation_loss"
    try:
        if (
            judged
            and finished >= FINISHED_BEFORE_STOPPING
            and _should_prune(sweep, trial, name, overrides)
        ):
            run = read_run(sweep.root, name)
            reason = "Its validation loss trailed the median of the finished trials."
            log.info("%s stops early. %s", name, reason)
            score = run.results()["validation_loss"]
            return _trial(run, values, state="stopped early", score=score, reason=reason)
        run_experiment(design.experiment, [*overrides, "window={}"], "evaluate", as_name=name)
    except DivergedError as error:
        return SweepTrial(experiment=name, values=values, state="diverged", reason=str(error))
    except UserError as error:
        if not finished:  # the fault may be every trial's, and fixing it must not cost this one
            raise
        return SweepTrial(experiment=name, values=values, state="failed", reason=str(error))
    return _finished(read_run(sweep.root, name), design, trial, values)


def _finished(
    run: PastRun, design: Design, trial: optuna.Trial, values: dict[str, str]
) -> SweepTrial:
    score = run.results()[design.objective]
    if score is None and not run.history.validations:
        raise UserError(f"{run.name} holds no data out, so trials cannot be ranked. Hold some out.")
    if score is None or not math.isfinite(score):
        return _trial(run, values, state="diverged", reason="Its held-out loss is not finite.")
    if design.objective == "validation_loss":
        steps, losses = zip(*((v.step, v.loss) for v in run.history.validations), strict=True)
        for mark in range(1, _MARKS):
            _report(trial, float(np.interp(steps[-1] * mark / _MARKS, steps, losses)), mark)
    return _trial(run, values, state="finished", score=score)


def _should_prune(sweep: Sweep, trial: optuna.Trial, name: str, overrides: list[str]) -> bool:
    """Train up to one validation part of the way in, and hold it against the finished trials."""
    run_experiment(sweep.design.experiment, overrides, "dry_run", as_name=name)
    job = load_job(sweep.root, name)
    plan, folder = Plan.read(job.layout.plan), run_folder(job.layout)
    epochs_per_step = (plan.passes or 1) / plan.steps
    every = Interval.parse(job.settings.validation.every, 1 / epochs_per_step, plan.steps).steps
    step = every * max(1, round(_JUDGED_AT * plan.steps / every)) if every else plan.steps
    if step > _TOO_LATE * plan.steps:
        return False
    if len(read_journal(folder).steps) < step:
        window = f"window={{passes: {(step - 0.5) * epochs_per_step!r}}}"
        with suppress(Paused):
            run_experiment(sweep.design.experiment, [*overrides, window], "train", as_name=name)
    for record in read_journal(folder).validations:
        if record.step == step:
            _report(trial, record.loss, max(1, round(_MARKS * step / plan.steps)))
    return trial.should_prune()


def _report(trial: optuna.Trial, loss: float, mark: int) -> None:
    with warnings.catch_warnings(action="ignore"):  # of a mark given when it was judged, or killed
        trial.report(loss, mark)


def _trial(run: PastRun, values: dict[str, str], **outcome: object) -> SweepTrial:
    history = run.history
    measured = {
        "steps": history.steps[-1].step,
        "flops": sum(step.flops for step in history.steps),
        "curve": [(record.step, record.loss) for record in history.validations],
    }
    return SweepTrial.model_validate(
        {"experiment": run.name, "values": values} | measured | outcome
    )


def _write_results(sweep: Sweep, study: Study) -> SweepResults:
    trials = list({trial.experiment: trial for trial in study.done()}.values())
    results = SweepResults.of(sweep.name, sweep.design.objective, trials)
    if finished := [trial.experiment for trial in results.trials if trial.state == "finished"]:
        answers = {name: read_answers(Layout(sweep.root, name)) for name in finished}
        results = results.model_copy(update={"tied": not_beaten(answers.pop(finished[0]), answers)})
    results.write(sweep.folder / "sweep.json")
    write_atomically(sweep.page, sweep_page(results, _valid_settings(sweep, trials)))
    return results


def _valid_settings(sweep: Sweep, trials: list[SweepTrial]) -> dict[str, Experiment]:
    params, design, settings = Params.read(sweep.root), sweep.design, {}
    for trial in trials:
        with suppress(UserError):
            overrides = design.overrides_for(trial.values)
            settings[trial.experiment] = params.load(design.experiment, overrides)
    return settings
