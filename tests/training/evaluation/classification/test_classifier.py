import numpy as np
import pytest
import torch

from fournee.training.evaluation.classification import classifier as module
from fournee.training.evaluation.classification.calibration import fit_temperature, probabilities
from fournee.training.evaluation.classification.classifier import Classifier, LabelTree
from tests.tiny import WORDS, tiny_model, tiny_tokenizer

FEW = ["pain", "pain perdu", "sel", "1", "10"]
MANY = [f"{first} {second}" for first in "abcdefghijklmnopqrst" for second in WORDS[:4]]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def prompts(tokenizer):
    chats = ([{"role": "user", "content": " ".join(WORDS[:n])}] for n in (1, 4, 9))
    texts = (
        tokenizer.apply_chat_template(c, tokenize=False, add_generation_prompt=True) for c in chats
    )
    return [tokenizer.encode(text) for text in texts]


@torch.no_grad()
def one_by_one(model, tokenizer, labels):
    def logprob(prompt, label):
        ids = torch.tensor([prompt + tokenizer.encode(f"{label}<|im_end|>")])
        logprobs = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        return logprobs.gather(1, ids[0, len(prompt) :, None]).sum().item()

    return np.array([[logprob(prompt, label) for label in labels] for prompt in prompts(tokenizer)])


@pytest.mark.parametrize("family", ["llama", "gemma2", "mamba"])  # the last cannot be packed
def test_a_label_scores_the_probability_of_its_tokens_and_of_stopping(tokenizer, family):
    model = tiny_model(family).eval()
    found = Classifier(model, LabelTree.of(FEW, tokenizer)).logprobs(prompts(tokenizer))
    expected = one_by_one(model, tokenizer, FEW)
    assert found == pytest.approx(expected, abs=1e-3)


def test_unlikely_branches_are_skipped_and_the_best_label_is_exact(tokenizer, monkeypatch):
    model, scored = tiny_model().eval(), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(120):  # each prompt learns two labels, with different first tokens
        label = MANY[8 * (step % 3) + 40 * (step % 2)]
        ids = torch.tensor([prompts(tokenizer)[step % 3] + tokenizer.encode(f"{label}<|im_end|>")])
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    real = module.Scorer.likelihoods
    monkeypatch.setattr(module.Scorer, "likelihoods", lambda m, r: scored.extend(r) or real(m, r))
    classifier = Classifier(model, LabelTree.of(MANY, tokenizer))
    found, expected = classifier.logprobs(prompts(tokenizer)), one_by_one(model, tokenizer, MANY)
    assert len(scored) < found.size / 3
    assert found.argmax(1).tolist() == expected.argmax(1).tolist()
    assert probabilities(found, 1) == pytest.approx(probabilities(expected, 1), abs=0.02)
    assert classifier.logprobs(prompts(tokenizer)[1:2]) == pytest.approx(found[1:2], rel=1e-3)


def test_a_broken_model_still_gives_a_label(tokenizer):
    model = tiny_model().eval()
    model.lm_head.weight.data[:] = torch.nan
    (first, *_) = Classifier(model, LabelTree.of(MANY, tokenizer)).predict(prompts(tokenizer))
    assert first.label in MANY and first.confidence == pytest.approx(1 / len(MANY))


@pytest.mark.parametrize("overconfidence", [0.5, 1, 3])
def test_calibration_finds_the_temperature_that_the_labels_were_drawn_at(overconfidence):
    draw = np.random.default_rng(0)
    scores = 3 * draw.normal(size=(2000, 8))
    truths = (scores + draw.gumbel(size=scores.shape)).argmax(1)
    assert fit_temperature(overconfidence * scores, truths) == pytest.approx(
        overconfidence, rel=0.1
    )


def test_a_few_rows_without_a_mistake_do_not_make_the_model_certain():
    scores = np.tile([4.0, 0.0], (10, 1))
    assert probabilities(scores, fit_temperature(scores, np.zeros(10, int))).max() < 0.99
