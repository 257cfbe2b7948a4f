import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fournee.training import Trainer
from fournee.training.batching.micro_batches import MicroBatchLimits, Parts
from fournee.training.data.store import write_store
from fournee.training.forward.packing import pack
from fournee.training.loop import memory
from fournee.training.sample import Sample
from tests.training.forward.references import assert_matches_reference, lively, tree_samples


def spelled(*runs):
    ids = np.concatenate([np.full(length, token) for token, length in runs])
    return Sample(ids, np.ones(len(ids), bool))


def parts_of(samples):
    return Parts.by_prefix(samples, lambda sample: [sample])


def computed(parts, places):
    return pack([parts.get(place) for place in places], share_prefix=True).ids.shape[1]


RUNS = st.lists(st.tuples(st.integers(0, 2), st.integers(2, 60)), min_size=1, max_size=4)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.lists(RUNS, min_size=1, max_size=20), st.integers(1, 3), st.integers(1, 300))
def test_every_part_is_placed_once_and_no_pack_computes_more_than_it_may(rows, devices, tokens):
    parts = parts_of([spelled(*runs) for runs in rows])
    plan = parts.partition(devices, MicroBatchLimits(tokens=tokens))
    packs = [places for device in plan for places in device if places]
    assert sorted(place for places in packs for place in places) == list(range(len(rows)))
    assert len({len(device) for device in plan}) == 1
    assert all(computed(parts, places) <= sum(parts.costs(places)) for places in packs)
    assert all(len(places) == 1 or sum(parts.costs(places)) <= tokens for places in packs)


def test_the_contexts_of_a_chat_meet_in_one_micro_batch():
    samples = [spelled((9, 20), (chat, 60), (turn, 10)) for turn in (5, 6, 7) for chat in range(4)]
    parts = parts_of(samples)
    [packs] = parts.partition(1, MicroBatchLimits(tokens=140))
    assert [computed(parts, places) for places in packs] == [20 + 60 + 3 * 9] * 4


def test_a_start_that_fills_the_budget_is_still_shared_until_memory_runs_out():
    parts = parts_of([spelled((9, 200), (turn, 10)) for turn in range(4)])
    limits = MicroBatchLimits(tokens=150, tree_tokens=450)
    counts = []
    while len(first := (packs := parts.partition(1, limits)[0])[0]) > 1:
        counts.append(len(packs))
        limits = limits.tightened(parts.costs(first), False, 7 / 8)
    assert (counts, len(packs), limits.tokens) == ([1, 2], 4, 150)


def test_samples_that_pass_the_budget_anyway_share_less_than_half_of_themselves():
    limits = MicroBatchLimits(tokens=100, tree_tokens=400)
    long, short = (parts_of([spelled((9, 45), (turn, n)) for turn in (5, 6)]) for n in (90, 45))
    assert long.partition(1, limits) == [[[0, 1]]]
    assert short.partition(1, limits) == [[[0], [1]]]


def test_a_history_of_many_budgets_is_computed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_TOKENS", range(12, 12))
    samples = [spelled((3, 50), (turn, 4)) for turn in (5, 6)]
    engine = Trainer(lively(), write_store(tmp_path, samples, "chat", 64, rows=[0, 0])).engine
    step = engine.loader.prepare(np.array([0]), engine.sizer.limits)
    assert engine.sizer.limits.tokens == 12
    assert [micro.batch.tokens for micro in step.micro_batches] == [50 + 2 * 3]


@pytest.mark.parametrize("hardware", [{"micro_batch_tokens": 70}, {"fast_path": False}])
def test_a_chat_of_several_contexts_may_be_cut_and_keeps_its_gradients(hardware, tmp_path):
    store = write_store(tmp_path, tree_samples(), "chat", 64, rows=[0] * 9 + [1, 2, 2])
    assert_matches_reference(lively(), store, {"device": "cpu", **hardware}, batch_size=3)


def test_a_step_draws_all_the_contexts_of_a_chat_and_computes_its_history_once(tmp_path):
    samples = [spelled((chat, 40), (turn, 10)) for chat in range(4) for turn in (5, 6, 7)]
    store = write_store(tmp_path, samples, "chat", 64, rows=np.repeat(range(4), 3))
    trainer = Trainer(lively(), store, batch_size=2, hardware={"micro_batch_tokens": 90})
    step = trainer.engine.loader.prepare(np.array([3, 0]), trainer.engine.sizer.limits)
    assert [micro.batch.tokens for micro in step.micro_batches] == [40 + 3 * 9] * 2
