"""The whole bill, on figures that are round enough to work out by hand."""

import json

import pytest

from fournee.training.errors import UserError
from fournee.training.planning.bill import (
    InferenceWork,
    remaining_training_seconds,
    stage_seconds,
    with_bill,
)
from fournee.training.planning.forecast import forecast, refuse_if_unaffordable
from fournee.training.planning.formatting import describe
from fournee.training.planning.plan import Plan
from fournee.training.records import Inference
from tests.training.planning.profiles import experiment, profile

SPEED = Inference(load_seconds=2, read_seconds=0.001, step_seconds=0.1, token_seconds=0.01)
WORK = {"evaluate": InferenceWork(10_000, 1000, 100), "generate": InferenceWork(0, 200, 50)}
A_DOLLAR_A_SECOND = {"per_hour": 3600}


def billed(steps_done=0, **sections):
    settings = experiment(**sections)
    plan = forecast(settings, profile(inference=SPEED, export_bytes=3 * 10**8), 100)
    stages = stage_seconds(plan, settings, WORK, steps_done)
    return with_bill(plan, settings, stages, sum(stages.values()))


def test_the_bill_has_every_stage_and_the_time_between_them():
    plan = billed(cost=A_DOLLAR_A_SECOND)
    own = {"train": plan.seconds + 1, "evaluate": 4 + 30 + 1, "generate": 4 + 7}
    nothing = dict.fromkeys(("export", "report", "push"), 0)
    assert plan.stages == pytest.approx({stage: n + 1 for stage, n in (own | nothing).items()})
    assert plan.total_seconds == pytest.approx(plan.seconds + 53) == plan.total_dollars
    assert plan.later_seconds == pytest.approx(51)
    assert plan.total_seconds_range[0] < plan.total_seconds < plan.total_seconds_range[1]
    assert "36 s evaluate" in describe(plan)


def test_files_to_convert_and_to_upload_are_paid_for():
    plain = billed().stages
    shipped = billed(export={"gguf": ["f16"]}, push={"repo": "a/b"}, storage="s3://a").stages
    assert shipped["push"] - plain["push"] == pytest.approx((3e8 + 2e8) / 5e7)
    assert shipped["train"] - plain["train"] == pytest.approx(3e8 / 5e7)
    assert shipped["export"] > plain["export"] + 15


def test_steps_that_are_done_are_not_billed_again():
    plan = billed(validation={"every": "never"}, checkpoint={"every": "never"})
    assert remaining_training_seconds(plan, 0) - remaining_training_seconds(
        plan, 25
    ) == pytest.approx(25)
    assert remaining_training_seconds(plan, 100) == plan.overhead_seconds


def test_the_cap_counts_the_later_stages_and_what_was_spent():
    plan = billed(cost=A_DOLLAR_A_SECOND)
    capped = experiment(cost=A_DOLLAR_A_SECOND | {"cap": round(plan.total_seconds) + 10})
    refuse_if_unaffordable(plan, capped, 10**12, spent_seconds=9)
    with pytest.raises(UserError, match=r"20 s is spent.*train\.dollars: 1\d\d"):
        refuse_if_unaffordable(plan, capped, 10**12, spent_seconds=20)


def test_a_plan_with_no_later_stages_totals_its_training():
    fields = json.loads(billed(cost=A_DOLLAR_A_SECOND).model_dump_json())
    older = {k: v for k, v in fields.items() if not k.startswith(("total", "stages", "inference"))}
    plan = Plan.model_validate(older)
    assert (plan.total_seconds, plan.total_dollars) == (plan.seconds, plan.dollars)
