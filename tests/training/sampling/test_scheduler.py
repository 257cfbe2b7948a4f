import gc
import weakref

import pytest
import torch

from fournee.training.sampling import sampler
from fournee.training.sampling.kv_cache import KVCache
from fournee.training.sampling.sampler import check_sampler, complete, generate, requests_for
from tests.tiny import tiny_tokenizer
from tests.training.sampling.test_sampler import PROMPTS, greedy_alone, lively

BLOCK = 16


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def caches(monkeypatch):
    """Every cache that is made. Memory that was never written is NaN."""
    made, make = [], KVCache.__init__

    def poisoned(self, *given):
        make(self, *given)
        self.blocks = self.free_blocks
        made.append(self)
        for layer in self.layers:
            layer.keys.fill_(torch.nan), layer.values.fill_(torch.nan)

    monkeypatch.setattr(KVCache, "__init__", poisoned)
    return made


def uneven(model, tokenizer, batch_size, length=40, stops=range(2, 14), **how):
    """Groups whose answers end at different times."""
    model.generation_config.eos_token_id = list(stops)
    prompts = [prompt for prompt in (*PROMPTS, [8, 90] * BLOCK) for _ in range(3)]
    requests = requests_for(model, tokenizer, prompts, length, 7)
    complete(model, requests, 3.0, batch_size, **how)
    return [(request.ids, pytest.approx(request.entropy, rel=1e-3)) for request in requests]


def tokens_computed(model):
    widths = []
    model.model.norm.register_forward_pre_hook(lambda _, given: widths.append(given[0].shape[1]))
    return widths


def test_rows_are_reused_as_answers_end_and_a_group_s_prompt_is_read_once(tokenizer, caches):
    model = lively("mistral")
    alone, widths = uneven(model, tokenizer, 1), tokens_computed(model)
    assert uneven(model, tokenizer, 7) == alone
    lengths = [len(ids) for ids, _ in alone]
    assert len(set(lengths)) > 4 and max(lengths) == 40
    assert sum(widths) == sum(map(len, PROMPTS)) + 2 * BLOCK + sum(lengths) - len(lengths)
    assert all(cache.free_blocks == cache.blocks for cache in caches)


def test_a_group_stores_its_prompt_s_full_blocks_once(tokenizer, caches):
    model, prompt = lively(), list(range(20, 20 + 5 * BLOCK + 3))
    answers = generate(model, tokenizer, [prompt] * 8, 6)
    assert [answer.ids for answer in answers] == [greedy_alone(model, prompt, 6)] * 8
    assert caches[-1].blocks == 5 + 8


@pytest.mark.parametrize("blocks", [0, 20])
def test_a_small_cache_preempts_answers_and_changes_none(blocks, tokenizer, caches, monkeypatch):
    model = lively()
    widths, layout = tokens_computed(model), check_sampler(model).path.layout
    widths.clear()
    roomy, once = uneven(model, tokenizer, 12, 50, stops=[2]), sum(widths)
    monkeypatch.setattr(sampler, "CPU_KV_CACHE_BYTES", blocks * BLOCK * layout.token_bytes)
    assert uneven(model, tokenizer, 12, 50, stops=[2]) == roomy
    assert once < sum(widths) - once < 2 * once
    assert caches[-1].free_blocks == caches[-1].blocks == max(blocks, 6)  # the longest takes 6


def test_the_cache_is_freed_with_no_help_from_the_garbage_collector(tokenizer, monkeypatch):
    made, make = [], KVCache.__init__

    def noting(self, *given):
        make(self, *given)
        made.append(weakref.ref(self.layers[0].keys))

    monkeypatch.setattr(KVCache, "__init__", noting)
    gc.disable()
    try:
        generate(lively(), tokenizer, PROMPTS, 3)
        assert made and not any(each() is not None for each in made)
    finally:
        gc.enable()


def test_running_out_of_memory_changes_no_answer(tokenizer):
    model = lively()
    roomy = generate(model, tokenizer, [[44]] * 8, 5, temperature=2)

    def allocate(_, given):
        if given[0].shape[1] > 3:
            torch.empty(2**60, dtype=torch.uint8)

    model.model.norm.register_forward_pre_hook(allocate)
    assert generate(model, tokenizer, [[44]] * 8, 5, temperature=2) == roomy
