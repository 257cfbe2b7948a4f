"""A plan from this machine's dry run, brought up to date."""

from collections.abc import Sequence

from ..tasks.workspace.bookkeeping.spending import read_spending
from ..tasks.workspace.resolved import load_job
from ..tasks.workspace.results.outputs import Outputs
from ..tasks.workspace.root import enter_workspace
from ..training.display.units import duration, money
from ..training.planning.plan import Plan
from .pipeline import run_experiment


def plan_here(name: str, overrides: Sequence[str]) -> tuple[Plan, str]:
    """The plan, and what was spent so far, in words.

    plan.json is of the dry run's day. Steps may have been taken since, or later stages changed.
    """
    root = enter_workspace()
    job = load_job(root, run_experiment(name, overrides, "dry_run"))
    finished = Outputs(job.layout).done()

    from ..tasks.runs.bill import billed  # it loads the tokenizer's libraries

    seconds, cost = read_spending(job.layout).total, job.settings.cost
    spent = duration(seconds) + (f", {money(cost.dollars(seconds))}" if cost.per_hour else "")
    return billed(job, Plan.read(job.layout.plan), finished), f"{spent} so far"
