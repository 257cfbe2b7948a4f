"""Which trials a search runs, what it concludes, and what it may cost."""

import math

import pytest

from fournee.training.planning.lr_search import LrSearch, estimate_lr, plan_search
from fournee.training.recipe import settle
from fournee.training.records import LrTrial, Placement
from fournee.training.settings.model import ModelSettings
from fournee.training.settings.train import TrainSettings
from tests.training.planning.profiles import METHOD

LORA = ModelSettings(name="a/model", lora={})
SEARCH = LrSearch(estimate=1e-3, bounds=(1e-5, 1e-2), trial_steps=16, transfer=0.5)


def searched(loss, search=SEARCH):
    trials = []
    while lr := search.next_lr(trials):
        trials.append(LrTrial(lr=lr, steps=16, loss=loss(lr), seconds=1))
    return search.best_lr(trials), len(trials)


def valley(best, steeper_above=1):
    return lambda lr: math.log(lr / best) ** 2 * (steeper_above if lr > best else 1)


def planned(steps, parameters=10**8, held_out=(100, 10_000), **train):
    method = METHOD.model_copy(
        update={"parameters": parameters, "placement": Placement(device="cuda")}
    )
    recipe = settle(TrainSettings(**train), LORA, 500)
    return plan_search(recipe, LORA, method, steps, 500, held_out)


@pytest.mark.parametrize(("best", "trials"), [(2e-3, 3), (3e-3, 3), (6e-4, 3), (6e-3, 4)])
def test_the_trials_bracket_the_best_rate_and_the_run_takes_its_share(best, trials):
    assert searched(valley(best)) == (pytest.approx(best / 2, rel=0.05), trials)


def test_a_longer_run_takes_a_lower_rate_and_a_decaying_schedule_a_higher_peak():
    short, long = planned(100).transfer, planned(10**4).transfer
    assert (short, long) == pytest.approx((1.1, 0.43), rel=0.03)
    assert planned(10**4, schedule="constant").transfer == pytest.approx(long / 2, rel=0.03)


def test_the_lower_rate_wins_a_near_tie():
    losses = {2e-3: 1.4665, 6.7e-4: 1.4681, 2.2e-4: 1.6}
    assert searched(losses.get) == (pytest.approx(6.7e-4 / 2, rel=0.02), 3)


def test_a_loss_that_rises_faster_above_moves_the_choice_down():
    assert 5e-4 < searched(valley(2e-3, steeper_above=5))[0] < 1e-3


@pytest.mark.parametrize("failed", [math.nan, math.inf])
def test_a_rate_that_diverges_is_avoided(failed):
    assert searched(lambda lr: failed if lr > 3e-3 else 1 / lr)[0] < 1e-3
    assert searched(lambda lr: failed)[0] < 1e-4


def test_the_choice_stays_in_the_typical_range_and_above_the_final_lr():
    assert searched(lambda lr: 1 / lr, planned(1000))[0] == 2e-3
    assert searched(lambda lr: lr, planned(1000, final_lr=8e-4))[0] == 8e-4


@pytest.mark.parametrize("parameters", [10**8, 8 * 10**9, 7 * 10**10])
@pytest.mark.parametrize("steps", [100, 600, 1999, 2000, 10**4, 10**6])
def test_a_search_is_brief_or_a_small_share_of_the_run(parameters, steps):
    step_seconds = 6 * parameters * 16 * 500 / 1.5e14
    seconds = planned(steps, parameters).max_seconds([], step_seconds)
    assert seconds <= max(180, 0.04 * steps * step_seconds)
    assert seconds > 0 or (steps < 2000 and parameters > 10**9)
    assert planned(steps, parameters, hours=1).max_seconds([], 1) <= 0.04 * steps


@pytest.mark.parametrize(
    ("search", "reason"),
    [
        (planned(99), "too short"),
        (planned(200, held_out=(2, 100)), "8 validation rows"),
        (planned(600, 7 * 10**10), "more than 5%"),
    ],
)
def test_without_trials_the_estimate_stands_and_the_plan_says_why(search, reason):
    assert search.next_lr([]) is None
    assert search.best_lr([]) == search.estimate
    assert reason in search.explain([])


@pytest.mark.parametrize(
    ("model", "parameters", "lr"),
    [
        (LORA, 135e6, 1e-3),
        (LORA, 8e9, 3.6e-4),
        (ModelSettings(name="a/model", lora={"alpha": 64}), 135e6, 5e-4),
        (ModelSettings(name="a/model"), 8e9, 3.6e-5),
        (ModelSettings(family="llama"), 135e6, 1e-3),
        (ModelSettings(depth=10), 135e6, 0.02),
    ],
)
def test_the_estimate_follows_the_model(model, parameters, lr):
    assert estimate_lr(settle(TrainSettings(), model, 1), model, parameters) == lr
