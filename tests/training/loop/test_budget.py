"""A budget's rule, on simulated runs. tests/tasks/runs/test_pacing.py has real ones."""

from itertools import pairwise
from random import Random

import pytest

from fournee.training.checkpoints.state import RunState
from fournee.training.loop.budget import Budget, Forecast, RunLength
from fournee.training.records import StepRecord

CLOSING = 2


def take_step(state, seconds):
    state.step += 1
    state.history.steps.append(
        StepRecord.model_construct(step=state.step, samples=1, seconds=seconds)
    )


def simulate(planned, seconds_at):
    """Steps were forecast at 1 s. `seconds_at` takes the share of the budget that is spent."""
    budget, state, spent = (planned + CLOSING) / 0.95, RunState(), 0.0
    pace, positions = RunLength(state, planned, 0, Forecast(1, 0, CLOSING), Budget(budget)), []
    while state.step < pace.total_steps:
        if resize := pace.refit(spent):
            pace.resize(resize)
        positions.append(pace.position(state.step + 1))
        take_step(state, seconds := seconds_at(spent / budget))
        spent += seconds
    return (spent + CLOSING * seconds) / budget, positions, state.resizes


@pytest.mark.parametrize("planned", [100, 1000])
@pytest.mark.parametrize("slowdown", [1.2, 2, 3])
@pytest.mark.parametrize("when", [0, 0.3, 0.5, 0.8])
def test_a_slowed_run_fills_its_budget_and_goes_through_its_whole_schedule(planned, slowdown, when):
    noise = Random(0).uniform
    used, positions, resizes = simulate(
        planned, lambda spent: noise(0.9, 1.1) * (slowdown if spent >= when else 1)
    )
    assert 0.9 < used <= 1
    assert all(earlier < later for earlier, later in pairwise(positions))
    assert positions[-1] > 0.9 * planned
    assert len(resizes) <= 12


def test_noise_and_a_faster_machine_leave_the_run_as_it_was_planned():
    noise = Random(1).uniform
    for seconds_at in (lambda _: noise(0.7, 1.3), lambda _: 0.5):
        _, positions, resizes = simulate(1000, seconds_at)
        assert (positions, resizes) == (list(range(1, 1001)), [])


def test_steps_are_taken_back_when_the_machine_recovers():
    used, _, resizes = simulate(1000, lambda spent: 3 if 0.1 < spent < 0.3 else 1)
    assert resizes[-1].total_steps > min(resize.total_steps for resize in resizes)
    assert 0.85 < used <= 1


def test_the_time_left_follows_the_recent_steps_and_forgets_a_stall():
    state = RunState()
    pace = RunLength(state, 20, 0, Forecast(1, 0.5, 4, later_seconds=100))
    assert pace.seconds_left() is None
    for seconds in (1, 1, 50, 1):
        take_step(state, seconds)
    assert pace.seconds_left() == 16 * 1.5 + 4 + 100
    for seconds in (2, 2, 2, 2):
        take_step(state, seconds)
    assert pace.seconds_left() == 2 * (12 * 1.5 + 4) + 100
