import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fournee.training.data.store import Sample
from fournee.training.engine.cutting import Limits
from fournee.training.engine.parts import Parts
from fournee.training.fastpath.packing import pack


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
    plan = parts.share_out(devices, Limits(tokens=tokens))
    packs = [places for device in plan for places in device if places]
    assert sorted(place for places in packs for place in places) == list(range(len(rows)))
    assert len({len(device) for device in plan}) == 1
    assert all(computed(parts, places) <= sum(parts.costs(places)) for places in packs)
    assert all(len(places) == 1 or sum(parts.costs(places)) <= tokens for places in packs)


def test_the_contexts_of_a_chat_meet_in_one_micro_batch():
    samples = [spelled((9, 20), (chat, 60), (turn, 10)) for turn in (5, 6, 7) for chat in range(4)]
    parts = parts_of(samples)
    [packs] = parts.share_out(1, Limits(tokens=140))
    assert [computed(parts, places) for places in packs] == [20 + 60 + 3 * 9] * 4


def test_a_start_that_fills_the_budget_is_still_shared_until_memory_runs_out():
    parts = parts_of([spelled((9, 200), (turn, 10)) for turn in range(4)])
    limits = Limits(tokens=150, tree_tokens=450)
    counts = []
    while len(first := (packs := parts.share_out(1, limits)[0])[0]) > 1:
        counts.append(len(packs))
        limits = limits.tightened(parts.costs(first), False, 7 / 8)
    assert (counts, len(packs), limits.tokens) == ([1, 2], 4, 150)
