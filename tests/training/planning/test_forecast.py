import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fournee.training.errors import UserError
from fournee.training.planning.forecast import (
    forecast,
    refuse_if_unaffordable,
    steps_within_budget,
    timing_seconds,
)
from fournee.training.planning.formatting import describe, summary_line
from fournee.training.planning.plan import Plan
from tests.training.planning.profiles import experiment, profile, step


def test_a_run_is_the_sum_of_its_steps_validations_saves_and_overhead(tmp_path):
    wanted = experiment(validation={"every": 20}, checkpoint={"every": 30}, cost={"per_hour": 36})
    plan = forecast(wanted, profile(), 100)

    assert plan.validations == len([0, 20, 40, 60, 80, 100])
    assert plan.saves == len([20, 30, 40, 60, 80, 90, 100])
    assert plan.seconds == pytest.approx(100 + 6 * 2 + 7 * 0.5 + 7 + 3 + 1)  # 1 for Trackio
    assert plan.dollars == pytest.approx(plan.seconds / 100)
    assert (plan.passes, plan.tokens, plan.mfu) == pytest.approx((0.1, 100_000, 0.1))
    assert plan.seconds_range[0] < plan.seconds < plan.seconds_range[1]
    assert plan.disk_bytes == pytest.approx((2 + 1 + 1) * 12e8, rel=1e-3)
    plan.write(tmp_path / "plan.json")
    assert Plan.read(tmp_path / "plan.json") == plan


def test_a_run_that_never_validates_or_saves_holds_only_the_dry_runs_checkpoint():
    wanted = experiment(validation={"every": "never"}, checkpoint={"every": "never"})
    plan = forecast(wanted, profile(), 100)
    assert (plan.validations, plan.saves) == (0, 0)
    assert plan.disk_bytes == pytest.approx(12e8 + 4e8, rel=1e-3)


def test_intervals_in_minutes_and_passes_are_counted():
    intervals = {"validation": {"every": "1 pass"}, "checkpoint": {"every": "10 minutes"}}
    wanted = experiment(train={"batch_size": 10, "passes": 2.5}, **intervals)
    plan = forecast(wanted, profile(), 2500)
    assert plan.validations == len([0, 1000, 2000, 2500])
    assert plan.saves == 4 + 2 + 1


def test_a_profile_of_long_batches_is_scaled_to_the_usual_batch():
    long = [step(flops=work * 1e9, seconds=0.25 + 0.75 * work) for work in (2, 3, 4, 5, 6)]
    assert forecast(experiment(), profile(steps=long), 100).training_seconds == pytest.approx(100)


def test_the_time_between_steps_adds_up():
    usual, slower = (forecast(experiment(), profile(between_seconds=s), 100) for s in (0, 0.5))
    assert slower.seconds - usual.seconds == pytest.approx(50)


def test_a_late_compilation_stays_out_of_the_timing():
    steps = [step(seconds=40.0), *profile().steps]
    assert forecast(experiment(), profile(steps=steps), 100).training_seconds == pytest.approx(100)


def test_stalls_that_keep_coming_are_counted():
    steps = [step(seconds=11.0)] * 3 + [step()] * 7
    plan = forecast(experiment(), profile(steps=steps), 100)
    assert plan.training_seconds == pytest.approx(400)


def test_uneven_steps_widen_the_range():
    uneven = profile(steps=[step(seconds=seconds) for seconds in (0.5, 1.5) * 3])
    low, high = forecast(experiment(), uneven, 100).seconds_range
    even_low, even_high = forecast(experiment(), profile(), 100).seconds_range
    assert low < even_low < even_high < high


def test_a_growing_batch_makes_later_steps_longer():
    train = {"batch_size": 10, "steps": 30, "growth": {"max_batch_size": 40, "patience": 10}}
    plan = forecast(experiment(train=train), profile(), 30)
    assert plan.training_seconds == pytest.approx(10 + 20 + 40)


def d10(every):
    """nanochat's depth 10 on an A100: 285,000 tokens/s, and 70 s for one evaluation."""
    reported = profile(
        steps=[step(flops=524_288 * 5.78e8, seconds=524_288 / 285_000)],
        validation_seconds=70.0,
        samples=400_000,
        tokens=400_000 * 2048,
        flops=400_000 * 2048 * 5.78e8,
    )
    wanted = experiment(train={"batch_tokens": 524_288, "steps": 1500}, validation={"every": every})
    return forecast(wanted, reported, 1500)


def test_the_reported_times_of_d10_follow_from_its_reported_speed():
    often, seldom = d10(100).seconds / 60, d10(300).seconds / 60
    assert often == pytest.approx(71, rel=0.15)
    assert seldom == pytest.approx(60, rel=0.15)
    assert often - seldom == pytest.approx(11, abs=2)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(steps=st.integers(200, 50_000), each=st.floats(0.5, 10), every=st.integers(1, 20))
def test_the_interval_that_a_warning_offers_ends_the_warning(steps, each, every):
    def warning(interval):
        wanted = experiment(
            train={"batch_size": 10, "steps": steps}, validation={"every": interval}
        )
        plan = forecast(wanted, profile(validation_seconds=each), steps)
        said = [text for text in plan.warnings if text.startswith("Validation")]
        assert bool(said) == (plan.validation_seconds > plan.seconds / 10)
        return said

    for text in warning(every):
        assert not warning(int(re.search(r"validation.every: (\d+)", text)[1]))


@pytest.mark.parametrize(
    ("train", "steps", "said"),
    [
        ({"passes": 6}, 6000, "6.0 passes"),
        ({"lr": 0.1}, 900, "train.lr is 0.1"),
        ({"clip": 0}, 900, "train.clip"),
        ({"warmup": 1000}, 900, "Warm-up takes 1,000 steps"),
    ],
)
def test_unusual_settings_get_one_warning(train, steps, said):
    (warning,) = forecast(experiment(train={"batch_size": 10} | train), profile(), steps).warnings
    assert said in warning


def test_a_default_rate_that_does_not_suit_is_not_the_user_s_mistake():
    tiny = profile()
    tiny = tiny.model_copy(
        update={"method": tiny.method.model_copy(update={"parameters": 10**5, "objective": "dpo"})}
    )
    (warning,) = forecast(experiment(), tiny, 1000).warnings
    assert warning.startswith("No learning rate was given, and the default of 1e-06")
    advised = float(warning.partition("Set train.lr: ")[2].rstrip("."))
    assert forecast(experiment(train={"lr": advised}), tiny, 1000).warnings == []


def test_usual_settings_get_none():
    plan = forecast(experiment(), profile(), 1000)
    assert plan.warnings == []
    assert "1,000 steps, 1.00 passes" in describe(plan)
    assert summary_line(plan).startswith("Forecast: 1,000 steps in 17.1 min")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(hours=st.floats(0.05, 500), every=st.sampled_from([7, "20%", "3 minutes", "never"]))
def test_a_budget_is_nearly_used_and_never_passed(hours, every):
    wanted = experiment(train={"batch_size": 10, "hours": hours}, validation={"every": every})
    plan = forecast(wanted, profile(), steps_within_budget(wanted, profile()))
    assert 0.9 * hours < plan.seconds / 3600 < hours


def test_dollars_buy_the_hours_that_they_pay_for():
    by_time = experiment(train={"hours": 2})
    by_cost = experiment(train={"dollars": 5}, cost={"per_hour": 2.5})
    assert steps_within_budget(by_cost, profile()) == steps_within_budget(by_time, profile())


def test_only_a_budget_lengthens_the_dry_run_and_never_by_much():
    lengths = ({"steps": 9}, {"hours": 0.05}, {"hours": 60})
    assert [timing_seconds(experiment(train=train)) for train in lengths] == [0, 18, 30]


def test_a_budget_too_small_for_one_step_is_refused():
    with pytest.raises(UserError, match=r"Raise train\.hours"):
        steps_within_budget(experiment(train={"hours": 0.001}), profile())


def test_a_run_over_the_cap_or_the_free_disk_is_refused():
    capped = experiment(cost={"per_hour": 36, "cap": 2})
    short, long = (forecast(capped, profile(), steps) for steps in (100, 1000))
    refuse_if_unaffordable(short, capped, short.disk_bytes)
    with pytest.raises(UserError, match=r"cost\.cap is \$2\.00"):
        refuse_if_unaffordable(long, capped, 10**12)
    with pytest.raises(UserError, match=r"checkpoint\.keep"):
        refuse_if_unaffordable(short, capped, short.disk_bytes - 1)
