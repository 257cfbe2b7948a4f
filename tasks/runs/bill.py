"""What an experiment has still to pay, under its present settings."""

from collections.abc import Collection

from ...training.checkpoints.folder import list_checkpoints, step_of
from ...training.planning.bill import stage_seconds, with_bill
from ...training.planning.plan import Plan
from ..evaluation.workload import evaluation_work
from ..workspace.job import Job
from .past_runs import run_folder


def billed(job: Job, plan: Plan, finished: Collection[str] = ()) -> Plan:
    steps_done = max(map(step_of, list_checkpoints(run_folder(job.layout))), default=0)

    def to_pay(most: bool) -> dict[str, float]:
        work = evaluation_work(job, plan.method, most)
        stages = stage_seconds(plan, job.settings, work, steps_done)
        return {stage: seconds for stage, seconds in stages.items() if stage not in finished}

    return with_bill(plan, job.settings, to_pay(most=False), sum(to_pay(most=True).values()))
