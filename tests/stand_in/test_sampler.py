"""The sampler's CUDA graphs, its fallbacks and its memory."""

import pytest
import torch

from fournee.training import load
from fournee.training.models.loading import build_model
from fournee.training.models.lora import add_adapter
from fournee.training.models.targets import choose_targets
from fournee.training.sampling import cuda_graphs
from fournee.training.sampling.paged_attention import flash, gathered
from fournee.training.sampling.sampler import check_sampler, complete, generate, requests_for
from fournee.training.settings.model import LoraSettings, ModelSettings
from tests.stand_in.card import Counts
from tests.stand_in.runs import pretrained
from tests.tiny import tiny_tokenizer

PROMPTS = [list(range(3, 3 + length)) for length in range(100, 164)]


def llama(name="llama"):
    return load(name, "cuda")[0].bfloat16()


def with_trained_tokens():
    base = build_model(ModelSettings(name="llama"), tiny_tokenizer(), dtype=torch.bfloat16)
    lora = LoraSettings(rank=4)
    return add_adapter(base, lora, choose_targets(base, lora, [1, 2])).cuda()


MODELS = {
    "plain": (llama, flash),
    "lora": (with_trained_tokens, flash),
    "dora": (lambda: pretrained(lora={"rank": 4, "dora": True}).cuda(), flash),
    "qlora": (lambda: pretrained(lora={"rank": 4, "quantize": True}), flash),
    "experts": (lambda: llama("qwen3_moe"), flash),
    "soft-cap": (lambda: llama("gemma2"), gathered),
    "fp32": (lambda: llama().float(), gathered),
}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def counts_of(work):
    before = Counts.now()
    work()
    return Counts.now() - before


@pytest.mark.parametrize("name", MODELS)
def test_eight_more_tokens_cost_nine_launches_and_one_wait(name, tokenizer):
    build, kernel = MODELS[name]
    model = build()
    trial = check_sampler(model)
    assert (trial.path.kernel, trial.path.cuda_graphs, trial.fallbacks) == (kernel, True, ())
    _, short, long = (  # the first call also waits to free what the trial has left
        counts_of(lambda tokens=tokens: generate(model, tokenizer, PROMPTS[:4], tokens, 1))
        for tokens in (9, 9, 17)
    )
    assert (long.captures, (long - short).waits) == (1, 1)
    assert 8 <= (long - short).launches <= 9


def test_a_batch_that_shrinks_from_200_rows_to_1_takes_four_graphs(tokenizer):
    model = llama()
    requests = [requests_for(model, tokenizer, [[5]], 2 + n, 0)[0] for n in range(200)]
    check_sampler(model)
    assert counts_of(lambda: complete(model, requests, 1, 256)).captures == 4


@pytest.mark.parametrize("is_noticed_in_the_warm_up", [True, False])
def test_a_model_that_waits_decodes_eagerly(is_noticed_in_the_warm_up, tokenizer, monkeypatch):
    if not is_noticed_in_the_warm_up:
        monkeypatch.setattr(cuda_graphs, "_SYNC_WARNING", "no such warning")
    model = llama()
    model.model.norm.register_forward_hook(lambda _, given, output: output + output.sum().item())
    (fallback,) = check_sampler(model).fallbacks
    assert "without CUDA graphs" in fallback
    assert ("waits for the device" if is_noticed_in_the_warm_up else "capture fails") in fallback
    assert len(generate(model, tokenizer, PROMPTS[:2], 3)[0].ids) == 3
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(2, device="cuda").shape == (2,)  # as dropout would, in the next step
    assert not check_sampler(llama()).fallbacks


def test_its_cache_and_its_graphs_are_gone_when_it_returns(tokenizer):
    model = llama()
    generate(model, tokenizer, PROMPTS[:1], 2)
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    generate(model, tokenizer, PROMPTS, 3, temperature=1)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) <= before


@pytest.mark.parametrize("spare_mib", [600, 160])
def test_on_a_crowded_card_the_cache_takes_only_what_is_free(spare_mib, tokenizer, monkeypatch):
    model = llama()
    generate(model, tokenizer, PROMPTS[:1], 2)
    free, total = (size // 2**20 for size in torch.cuda.mem_get_info())
    monkeypatch.setenv("STAND_IN_MIB", str(total - free + spare_mib))
    answers = generate(model, tokenizer, PROMPTS * 32, 2, batch_size=2048)  # 512 MiB of blocks
    assert [len(answer.ids) for answer in answers] == [2] * 2048
