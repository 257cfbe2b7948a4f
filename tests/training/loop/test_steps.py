"""What a step holds, how it is cut, and the rate that it gets."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fournee.training.batching.examples import Blocks
from fournee.training.batching.micro_batches import MicroBatchLimits, cut
from fournee.training.batching.order import count_steps, order_of
from fournee.training.data.store import write_store
from fournee.training.optim.schedule import lr_factor
from fournee.training.recipe import settle
from fournee.training.records import ValidationRecord
from fournee.training.sample import Sample
from fournee.training.settings.interval import Interval
from fournee.training.settings.model import ModelSettings
from fournee.training.settings.train import CheckpointSettings, TrainSettings

seeded = settings(derandomize=True, deadline=None, max_examples=80)


def recipe(model=None, **values):
    return settle(TrainSettings(**values), model, mean_length=100)


@seeded
@given(st.integers(1, 30), st.integers(1, 40), st.integers(1, 4), st.booleans())
def test_each_row_is_seen_exactly_once_a_pass(rows, batch, passes, growing):
    growth = {"max_batch_size": 3 * batch, "patience": 2} if growing else None
    chosen = recipe(passes=passes, batch_size=batch, growth=growth)
    order = order_of(chosen, rows)
    steps = [order.draws(step + 1)[1] for step in range(count_steps(chosen, rows, 0, 0))]
    assert Counter(np.concatenate(steps).tolist()) == dict.fromkeys(range(rows), passes)
    assert all(len(step) for step in steps)


def test_the_order_of_samples_never_changes_between_releases():
    order = order_of(recipe(steps=4, batch_size=5), 10)
    assert [order.draws(step)[1].tolist() for step in (1, 3)] == [[5, 0, 6, 4, 2], [3, 1, 2, 9, 5]]


def test_the_batch_doubles_on_schedule_up_to_its_cap():
    order = order_of(recipe(steps=9, batch_size=2, growth={"max_batch_size": 6, "patience": 2}), 50)
    assert [len(order.draws(step)[1]) for step in range(1, 8)] == [2, 2, 4, 4, 6, 6, 6]


def test_batch_and_length_can_be_given_in_tokens():
    assert recipe(batch_tokens=3200).batch_size == 32
    assert count_steps(recipe(tokens=16_000, batch_size=16), 50, 5000, 0) == 10
    assert count_steps(recipe(ModelSettings(depth=2), batch_size=10), 50, 5000, 1000) == 20


@seeded
@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=40),
    st.integers(1, 4),
    st.integers(1, 600),
    st.none() | st.integers(1, 5),
)
def test_a_cut_holds_each_sample_once_within_limits_and_in_balance(sizes, devices, tokens, most):
    plan = cut(sizes, devices, MicroBatchLimits(tokens=tokens, samples=most))
    packs = [pack for device in plan for pack in device]
    assert sorted(place for pack in packs for place in pack) == list(range(len(sizes)))
    assert len({len(device) for device in plan}) == 1
    assert all(len(pack) <= (most or 40) for pack in packs)
    assert all(len(pack) == 1 or sum(sizes[p] for p in pack) <= tokens for pack in packs)
    loads = [sum(sizes[place] for pack in device for place in pack) for device in plan]
    assert max(loads) - min(loads) <= max(sizes)


def test_accumulation_can_be_pinned():
    assert len(cut([5] * 8, 1, MicroBatchLimits(tokens=1000, passes=4))[0]) == 4


def test_blocks_are_full_and_rejoined_in_each_pass(tmp_path):
    documents = [
        Sample(np.array([n] * (n % 7 + 1) + [0]), np.ones(n % 7 + 2)) for n in range(1, 40)
    ]
    blocks = Blocks(write_store(tmp_path, documents, "text", 16), seed=1)
    passes = [[blocks.get(index, number).ids for index in range(len(blocks))] for number in (0, 1)]
    assert {len(block) for block in passes[0] + passes[1]} == {16}
    assert not {tuple(block) for block in passes[0]} & {tuple(block) for block in passes[1]}
    targets = Counter(np.concatenate([block[1:] for block in passes[0]]).tolist())
    everything = Counter(np.concatenate([document.ids for document in documents]).tolist())
    assert targets <= everything
    assert (everything - targets).total() < 16


@pytest.mark.parametrize(
    ("schedule", "halfway", "near_end"),
    [
        ("cosine", 0.55, 0.1),
        ("linear", 0.55, 0.109),
        ("polynomial", 0.325, 0.1),
        ("constant", 1, 1),
        ("flat-decay", 1, 0.118),
    ],
)
def test_schedules_warm_up_and_fall_to_the_final_rate(schedule, halfway, near_end):
    chosen = recipe(schedule=schedule, lr=1.0, final_lr=0.1, warmup=10)
    rates = [lr_factor(chosen, step, 110, []) for step in (1, 10, 61, 110)]
    assert rates == pytest.approx([0.1, 1, halfway, near_end], abs=1e-3)


def test_the_horizon_can_pass_the_end_of_the_run():
    assert lr_factor(recipe(schedule="linear", warmup=0, horizon=100), 11, 11, []) == 0.9


def test_a_plateau_halves_the_rate():
    losses = [ValidationRecord(step=0, loss=x, tokens=1, seconds=0) for x in (3, 2, 2, 2.1, 1)]
    chosen = recipe(schedule="plateau", warmup=0)
    assert [lr_factor(chosen, 9, 99, losses[:seen]) for seen in (3, 4, 5)] == [1, 0.5, 0.5]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (7, Interval(steps=7)),
        ("2 passes", Interval(steps=25)),
        ("30 minutes", Interval(seconds=1800)),
        ("10%", Interval(steps=20)),
        ("no", Interval()),
        (False, Interval()),
    ],
)
def test_intervals_are_read_as_written(written, meant):
    assert Interval.parse(CheckpointSettings(every=written).every, 12.5, 200) == meant


def test_a_long_run_of_many_passes_is_validated_more_often_by_default():
    runs = [(10, 40), (6000, 8000), (300, 3000), (80, 8000)]
    assert [Interval.parse("auto", *run).steps for run in runs] == [8, 1600, 300, 320]


@pytest.mark.slow
def test_the_engine_imports_without_the_pipelines_libraries():
    absent = "prefect dvc datasets trackio peft s3fs optuna submitit openpyxl orjson xxhash"
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))\n"
        "from fournee.training import Trainer; print(Trainer.__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "Trainer\n"
