import math
import random
import shlex
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fournee.training.data.store import TokenStore
from fournee.training.diagnosis.doctor import diagnose
from fournee.training.diagnosis.past_run import PastRun
from fournee.training.records import Event, History, Placement, ValidationRecord
from tests.training.diagnosis.runs import counting, trained
from tests.training.planning.profiles import METHOD, experiment, profile, step

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return counting(tmp_path_factory.mktemp("data") / "train", 600, seed=0)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return counting(tmp_path_factory.mktemp("data") / "validation", 20, seed=1)


def examine(data, held_out, **sections):
    history, summary, chosen = trained(data, held_out, **sections)
    return diagnose(PastRun("run", chosen, history, summary))


def change_of(found):
    words = shlex.split(found.command)
    assert words[:4] == ["fournee", "run", "run", "--set"]
    return words[4].split("=")


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"train": {"lr": 1e-3}},
        {"train": {"batch_size": 1, "steps": 120}},
        {"validation": {"every": "never"}},
    ],
)
def test_a_healthy_run_gets_a_clean_bill(data, held_out, sections):
    assert examine(data, held_out, **sections) is None


@pytest.mark.parametrize("rate", [0.3, 3.0])
def test_a_rate_far_too_high_is_named_and_the_remedy_cures_it(data, held_out, rate):
    found = examine(data, held_out, train={"lr": rate})
    assert found.kind == "rate_too_high"
    key, value = change_of(found)
    assert key == "train.lr"
    assert examine(data, held_out, train={"lr": float(value)}) is None


@pytest.mark.parametrize("every", ["20%", "never"])
def test_a_rate_far_too_low_is_named_and_the_remedy_cures_it(data, held_out, every):
    found = examine(data, held_out, train={"lr": 1e-6}, validation={"every": every})
    assert found.kind == "rate_too_low"
    assert "flat" in found.problem
    assert examine(data, held_out, train={"lr": float(change_of(found)[1])}) is None


def test_overfitting_is_named(tmp_path, held_out):
    found = examine(counting(tmp_path / "few", 12, seed=2), held_out, train={"steps": 150})
    assert found.kind == "overfitting"
    key, steps = change_of(found)
    assert key == "train.steps"
    assert int(steps) < 150


def test_a_slow_loader_is_named(tmp_path, held_out):
    class SlowDisk(TokenStore):
        def __getitem__(self, index):
            time.sleep(0.06)
            return super().__getitem__(index)

    counting(tmp_path / "slow", 100, seed=0)
    found = examine(SlowDisk(tmp_path / "slow"), None, train={"steps": 10})
    assert found.kind == "slow_loader"
    assert change_of(found)[0] == "hardware.workers"
    assert "--name" in found.command  # or the finished run would be found in the cache


def test_too_frequent_validation_is_named(data):
    found = examine(data, data, train={"steps": 30}, validation={"every": 1, "tokens": 3000})
    assert found.kind == "frequent_validation"
    assert change_of(found)[0] == "validation.every"


def recorded(losses, events=(), method=METHOD, **sections):
    steps = [step(number, loss=loss) for number, loss in enumerate(losses, 1)]
    history = History(steps=steps, events=list(events))
    return diagnose(PastRun("run", experiment(**sections), history, profile(method=method)))


FALLING = [3 - number / 50 for number in range(50)]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 10**6), st.integers(10, 1500), st.floats(0.01, 0.4), st.floats(0.1, 1))
def test_noise_around_a_falling_loss_is_no_fault(seed, steps, noise, fall):
    draw = random.Random(seed)
    trend = (2 + fall * math.exp(-5 * number / steps) for number in range(steps))
    assert recorded([draw.gauss(loss, noise * min(1, steps / 100)) for loss in trend]) is None


def test_a_flat_loss_is_no_fault_in_a_round_of_rejection_sampling():
    rounds = {"scorer": "reward.py:score", "after": "outputs/first/generations.json"}
    assert recorded([2.0] * 50).kind == "rate_too_low"
    assert recorded([2.0] * 50, rounds=rounds) is None


def test_nan_in_fp16_asks_for_bf16_and_otherwise_for_a_lower_rate():
    losses = FALLING + [math.nan] * 20
    fp16 = METHOD.model_copy(update={"precision": "fp16"})
    assert change_of(recorded(losses, method=fp16)) == ["train.precision", "bf16"]
    assert change_of(recorded(losses)) == ["train.lr", "2e-06"]


def test_spikes_with_no_clipping_ask_for_clipping():
    spiky = [9.0 if number in (15, 30, 45) else loss for number, loss in enumerate(FALLING)]
    assert change_of(recorded(spiky, train={"clip": 0})) == ["train.clip", "1.0"]


def test_a_repaired_out_of_memory_is_named():
    event = Event(step=3, kind="out_of_memory", message="Cut finer.")
    assert change_of(recorded(FALLING, [event])) == ["hardware.micro_batch_tokens", "1000"]


def test_sharded_gpus_that_mostly_wait_are_told_to_try_ddp():
    placement = Placement(device="cuda", devices=8, strategy="full", shard_size=8)
    found = recorded(FALLING, method=METHOD.model_copy(update={"placement": placement}))
    assert (found.kind, change_of(found)) == ("poor_scaling", ["hardware.preset", "speed"])


def test_a_run_that_failed_in_its_dry_run_is_diagnosed_too():
    history = History(steps=[step(1, loss=3.0), step(2, loss=math.inf)])
    assert diagnose(PastRun("run", experiment(train={"lr": 5}), history, None)).kind == "not_finite"


def on_pairs(first_loss=0.693, **last):
    start = {"chosen_log_prob": -40, "prefers_shorter": 0.5, "shorter_wins": 0.6}
    validations = [
        ValidationRecord(step=number, loss=0.5, tokens=1, seconds=0, figures=figures)
        for number, figures in ((0, start), (2, start | last))
    ]
    history = History(steps=[step(1, loss=first_loss), step(2, loss=0.6)], validations=validations)
    method = METHOD.model_copy(update={"objective": "dpo"})
    found = diagnose(PastRun("run", experiment(), history, profile(method=method)))
    return found and found.kind


def test_the_faults_that_a_preference_loss_hides_are_named():
    assert on_pairs(chosen_log_prob=-45, prefers_shorter=0.7) is None
    assert on_pairs(first_loss=0.9) == "wrong_reference"
    assert on_pairs(chosen_log_prob=-90) == "collapsing_chosen"
    assert on_pairs(prefers_shorter=0.98) == "length_shortcut"
    assert on_pairs(prefers_shorter=1, shorter_wins=1) is None
