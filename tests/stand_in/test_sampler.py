"""The sampler as evaluation uses it."""

import pytest
import torch

from fournee.training import load
from fournee.training.sampling.sampler import generate
from tests.stand_in.card import Counts

PROMPTS = [list(range(3, 3 + length)) for length in range(100, 164)]


@pytest.fixture
def loaded():
    model, tokenizer = load("llama", "cuda")
    generate(model.bfloat16(), tokenizer, PROMPTS[:1], 1)  # its trial
    return model, tokenizer


def test_a_token_costs_two_waits_however_many_rows_there_are(loaded):
    def waits(new_tokens):
        before = Counts.now()
        generate(*loaded, PROMPTS, new_tokens)
        return (Counts.now() - before).waits

    assert waits(12) - waits(2) == 2 * 10


def test_its_cache_is_gone_when_it_returns(loaded):
    before = torch.cuda.memory_allocated()
    generate(*loaded, PROMPTS, 3, temperature=1)
    assert torch.cuda.memory_allocated() <= before


def test_on_a_crowded_card_it_writes_fewer_answers_at_once(loaded):
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 80 * 2**20, dtype=torch.uint8, device="cuda")
    try:
        answers = generate(*loaded, PROMPTS * 16, 2, batch_size=1024)
    finally:
        del taken
        torch.cuda.empty_cache()
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert [len(answer.ids) for answer in answers] == [2] * 1024
