import pytest
import torch

from fournee.training.sampling import paged_attention
from fournee.training.sampling.sampler import check_sampler, generate
from fournee.training.sampling.trial import SamplerTrial
from tests.tiny import FAMILIES, tiny_model, tiny_tokenizer
from tests.training.sampling.test_sampler import PROMPTS, greedy_alone, lively


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_usual_families_take_the_paged_path_in_each_precision(family):
    trial = check_sampler(lively(family))
    assert (trial.path.kernel, trial.fallbacks) == (paged_attention.sparse, ())
    model = tiny_model(family)
    assert check_sampler(model).path.layout.dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert check_sampler(model).path.layout.dtype == torch.bfloat16


def test_a_model_with_its_own_attention_gives_the_same_through_its_own_cache(tokenizer):
    model = tiny_model("bloom", initializer_range=0.5).eval()
    model.generation_config.update(do_sample=True, repetition_penalty=5.0)
    answers = generate(model, tokenizer, PROMPTS, 8, batch_size=3)
    assert [answer.ids for answer in answers] == [greedy_alone(model, p, 8) for p in PROMPTS]
    assert check_sampler(model) == SamplerTrial(None)
    assert model.generation_config.repetition_penalty == 5.0


def test_a_kernel_that_ignores_a_long_window_is_passed_over(tokenizer, monkeypatch, caplog):
    def windowless(q, layer, tables, options, sparse=paged_attention.sparse):
        return sparse(q, layer, tables, options._replace(window=None))

    monkeypatch.setattr(paged_attention, "sparse", windowless)
    model = lively("mistral", sliding_window=24)  # more than the trial's prompts fill
    for _ in range(2):
        answers = generate(model, tokenizer, PROMPTS, 12)
    assert [answer.ids for answer in answers] == [greedy_alone(model, p, 12) for p in PROMPTS]
    assert caplog.text.count("Sampling is slower without sparse attention: its results") == 1
