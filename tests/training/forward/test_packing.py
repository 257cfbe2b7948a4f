import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fournee.training.forward.packing import pack
from fournee.training.sample import Sample

TOKENS = st.tuples(st.integers(0, 1), st.booleans())


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(TOKENS, max_size=9), min_size=1))
def test_every_target_is_predicted_from_exactly_its_own_context(rows):
    samples = [
        Sample(np.array([7] * 9 + [t for t, _ in row]), np.array([True] * 9 + [m for _, m in row]))
        for row in rows
    ]
    packed = pack(samples, share_prefix=True)
    bounds = packed.boundaries
    places = torch.arange(packed.ids.shape[1]) if bounds.spread is None else bounds.spread
    counts = [int(sample.mask[1:].sum()) for sample in samples]
    parts = (places.split(bounds.lengths.tolist()), packed.predictors.split(counts))
    for number, (sample, own, predictors) in enumerate(zip(samples, *parts, strict=True)):
        assert packed.ids[0, own].tolist() == sample.ids[: len(own)].tolist()
        assert packed.positions[0, own].tolist() == list(range(len(own)))
        assert predictors.tolist() == own[np.flatnonzero(sample.mask[1:])].tolist()
        queries = list(range(*bounds.offsets[number : number + 2]))
        assert queries and own[bounds.shared[number] :].tolist() == queries


def test_a_system_prompt_and_each_pairs_prompt_are_computed_once():
    def side(prompt, answer):
        return Sample(np.repeat([1, prompt, answer], [10, 20, 5]), np.arange(35) >= 30)

    samples = [side(2, 4), side(3, 4), side(2, 5), side(3, 5)]
    assert pack(samples, share_prefix=True).ids.shape[1] == 10 + 2 * 20 + 4 * 4
    assert pack(samples, share_prefix=False).ids.shape[1] == 4 * 34
