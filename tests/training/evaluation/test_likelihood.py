import pytest
import torch

from fournee.training.evaluation.likelihood import Continuation, Scorer
from tests.tiny import tiny_model

PROMPT = list(range(10, 70))
REQUESTS = [Continuation([*PROMPT, 100 + n, *[7] * (n % 3)], 1 + n % 3) for n in range(12)]


def own_log_probs(model, request):
    logits = model(torch.tensor([request.ids])).logits[0, -request.targets - 1 : -1]
    return logits.log_softmax(-1)


@pytest.mark.parametrize("family", ["llama", "mamba"], ids=["packed", "padded"])
def test_endings_of_one_prompt_get_the_models_own_scores(family):
    model = tiny_model(family, initializer_range=0.5).eval()
    requests = [
        *REQUESTS[:3],
        Continuation([*PROMPT, int(own_log_probs(model, REQUESTS[0]).argmax())], 1),
    ]
    scorer = Scorer(model)
    found, rows = scorer.likelihoods(requests), dict(scorer.predictions(requests))
    for index, request in enumerate(requests):
        expected, targets = own_log_probs(model, request), request.ids[-request.targets :]
        torch.testing.assert_close(rows[index], expected, atol=1e-3, rtol=0)
        nats = -expected[range(len(targets)), targets].sum().item()
        assert found[index].nats == pytest.approx(nats, rel=1e-4)
    assert [each.greedy for each in found] == [False, False, False, True]


def test_the_prompt_is_computed_once_for_all_its_endings():
    model, tokens = tiny_model().eval(), []
    scorer = Scorer(model)
    scorer.likelihoods(REQUESTS[:1])  # which tries the fast path
    model.model.norm.register_forward_pre_hook(lambda _, given: tokens.append(given[0].shape[1]))
    scorer.likelihoods(REQUESTS)
    assert sum(tokens) < len(PROMPT) + 2 * len(REQUESTS)
