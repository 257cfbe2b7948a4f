import copy

import pytest
import torch

from fournee.training.evaluation import drift
from fournee.training.evaluation.cached_model import CachedModel
from fournee.training.evaluation.drift import DriftProbe
from fournee.training.evaluation.drift_prompts import DRIFT_PROMPTS, replay_prompts
from tests.tiny import VOCABULARY, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("kept", [VOCABULARY, 16])
def test_drift_is_the_kl_divergence_along_the_base_s_answers(tmp_path, monkeypatch, kept):
    monkeypatch.setattr(drift, "_TOP_K", kept)
    tokenizer, base = tiny_tokenizer(), tiny_model(initializer_range=0.8).eval()
    moved = copy.deepcopy(base)
    moved.lm_head.weight.data += 0.1 * torch.randn_like(moved.lm_head.weight)
    prompts = ["pain four", "sel", "Répète 1: mie eau", "levain", "blé " * 300]
    probe = DriftProbe("text", prompts, [tokenizer.encode(prompt) for prompt in prompts], 6)

    def cached(name, model):
        return CachedModel(name, lambda: model, tokenizer, tokenizer.encode, tmp_path / name)

    answers = probe.ask_base(cached("base", base))
    assert probe.ask_base(cached("base", None)) == answers  # with no model to load
    assert max(a.drift for a in probe.measure(cached("same", base), answers)) < 1e-4

    found = probe.measure(cached("moved", moved), answers)
    assert [answer.tuned is not None for answer in found] == [True, True, True, False]
    assert [answer.drift for answer in found] == sorted((a.drift for a in found), reverse=True)
    for answer in answers:
        ids = torch.tensor([probe.ids[answer.place] + answer.ids[:-1]])
        p, q = (m(ids).logits[0, -len(answer.ids) :].log_softmax(-1) for m in (base, moved))
        whole = (p.exp() * (p - q)).sum(-1).mean().item()
        (ours,) = (one.drift for one in found if one.prompt == prompts[answer.place])
        assert ours == pytest.approx(whole, rel=1e-3 if kept == VOCABULARY else 0.1)


def test_no_prompt_that_measures_drift_is_replayed():
    replayed = set(replay_prompts(5000))
    assert len(replayed) > 700 and not replayed & set(DRIFT_PROMPTS)
