"""What the train stage paces itself by: the dry run's forecast, and the run's budget."""

from pathlib import Path

from ...training.loop.budget import Budget, Forecast
from ...training.planning.forecast import budget_seconds
from ...training.planning.plan import Plan
from ...training.records import Profile
from ...training.settings.experiment import Experiment
from ..workspace.layout import Layout


def forecast_of(layout: Layout, run_folder: Path) -> Forecast | None:
    if not layout.plan.exists():  # the stage was started by hand
        return None
    plan, profile = Plan.read(layout.plan), Profile.cached(run_folder / "rehearsal.json")
    validation = plan.validation_seconds / max(1, plan.validations)
    save = plan.saving_seconds / max(1, plan.saves)
    on_the_way = max(0, plan.validations - 2) * validation + plan.saving_seconds - save
    export = profile.export_seconds if profile else save
    return Forecast(
        step_seconds=plan.training_seconds / plan.steps,
        upkeep_seconds=on_the_way / plan.steps,
        closing_seconds=validation + save + export,
        later_seconds=plan.later_seconds,
    )


def budget_of(settings: Experiment) -> Budget | None:
    price = settings.cost.per_hour if settings.train.dollars else None
    return Budget(seconds, price) if (seconds := budget_seconds(settings)) else None
