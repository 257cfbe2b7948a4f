import pytest
import torch

from fournee.training.generation.sampler import rows
from fournee.training.generation.sampler.refilling import suits
from fournee.training.generation.sampling import generate, requests_for, write
from tests.tiny import FAMILIES, tiny_model, tiny_tokenizer
from tests.training.generation.test_sampling import PROMPTS, greedy_alone, lively


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_usual_families_take_the_fast_way(family, tokenizer):
    model = lively(family)
    generate(model, tokenizer, PROMPTS, 1)
    assert suits(model)


def test_a_model_with_its_own_attention_gives_the_same_through_its_own_cache(tokenizer):
    model = tiny_model("bloom", initializer_range=0.5).eval()
    model.generation_config.update(do_sample=True, repetition_penalty=5.0)
    answers = generate(model, tokenizer, PROMPTS, 8, batch_size=3)
    assert [answer.ids for answer in answers] == [greedy_alone(model, p, 8) for p in PROMPTS]
    assert not suits(model) and model.generation_config.repetition_penalty == 5.0


def uneven(model, tokenizer, length=40, **how):
    """Groups whose answers end at different times."""
    model.generation_config.eos_token_id = list(range(2, 14))
    requests = requests_for(model, tokenizer, [p for p in PROMPTS for _ in range(3)], length, 7)
    write(model, requests, 3.0, **how)
    return [request.ids for request in requests]


def test_rows_are_reused_as_answers_end_and_a_group_s_prompt_is_read_once(tokenizer):
    model, widths = lively("mistral"), []
    alone = uneven(model, tokenizer, batch_size=1)
    model.model.norm.register_forward_pre_hook(lambda _, given: widths.append(given[0].shape[1]))
    assert uneven(model, tokenizer, batch_size=7) == alone
    assert len({len(ids) for ids in alone}) > 4 and max(map(len, alone)) == 40
    assert sum(widths) == sum(map(len, PROMPTS)) + sum(len(ids) - 1 for ids in alone)


def test_with_fixed_shapes_one_graph_writes_every_token(tokenizer, monkeypatch):
    model, graphs = lively(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(rows._write, backend=backend, dynamic=False, fullgraph=True)
    monkeypatch.setattr(rows, "_compiled_write", lambda: compiled)
    for _ in range(2):
        found = uneven(model, tokenizer, 10, batch_size=7, compiled=True)
    assert found == uneven(model, tokenizer, 10, batch_size=7)
    assert len(graphs) == 1


def test_running_out_of_memory_changes_no_answer(tokenizer):
    model = lively()
    roomy = generate(model, tokenizer, [[44]] * 8, 5, temperature=2)

    def allocate(_, given):
        if given[0].shape[1] > 3:
            torch.empty(2**60, dtype=torch.uint8)

    model.model.norm.register_forward_pre_hook(allocate)
    assert generate(model, tokenizer, [[44]] * 8, 5, temperature=2) == roomy
