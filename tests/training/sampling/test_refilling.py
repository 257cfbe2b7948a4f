import gc
import weakref

import pytest
import torch

from fournee.training.models import compiling
from fournee.training.sampling import rows
from fournee.training.sampling.refilling import suits
from fournee.training.sampling.sampler import compile_sampler, generate, requests_for, write
from tests.tiny import FAMILIES, tiny_model, tiny_tokenizer
from tests.training.sampling.test_sampler import PROMPTS, greedy_alone, lively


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


def test_one_checked_graph_writes_for_any_rows_and_lengths(tokenizer, monkeypatch):
    model, graphs, real = lively(), [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def whole(function, dynamic, **_):
        return real(function, backend=backend, dynamic=dynamic, fullgraph=True)

    monkeypatch.setattr(torch, "compile", whole)
    monkeypatch.setattr(compiling, "_WHEN_FROZEN", "fail_on_recompile")
    compiled = compile_sampler(model, 5, 30)
    for length, count in ((10, 7), (70, 12), (4, 1)):
        found = uneven(model, tokenizer, length, batch_size=count, compiled=compiled)
        assert found == uneven(model, tokenizer, length, batch_size=count)
    assert len(graphs) == 1


def test_a_compiled_sampler_with_other_logits_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda write, **_: lambda *given: 2 * write(*given))
    with pytest.raises(RuntimeError, match="logits differ"):
        compile_sampler(lively(), 5, 30)


def test_the_cache_is_freed_with_no_help_from_the_garbage_collector(tokenizer, monkeypatch):
    made, make = [], rows.Rows.__init__

    def noting(self, *given):
        made.append(weakref.ref(self))
        make(self, *given)

    monkeypatch.setattr(rows.Rows, "__init__", noting)
    gc.disable()
    try:
        generate(lively(), tokenizer, PROMPTS, 3)
        assert made and not any(each() for each in made)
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
