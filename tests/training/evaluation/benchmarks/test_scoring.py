import json
import random

import pytest
import torch
import yaml

from fournee.training.errors import UserError
from fournee.training.evaluation.benchmarks.harness import harness_scores
from fournee.training.evaluation.benchmarks.scoring import respond, score
from fournee.training.evaluation.benchmarks.tasks import read_benchmarks
from fournee.training.evaluation.likelihood import (
    Continuation,
    encode,
    encode_for_core,
    likelihoods,
)
from fournee.training.evaluation.results.metrics import Metrics, Score, core_score
from fournee.training.settings.evaluation import EvaluateSettings
from tests.tiny import WORDS, tiny_model, tiny_tokenizer

NO_CAP = (None, 10**9)


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="module")
def model():
    return tiny_model(initializer_range=0.5).eval()


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def quiz(rows=40):
    draw = random.Random(0)

    def words():
        return " ".join(draw.choices(WORDS, k=draw.randint(1, 4)))

    return [
        {"query": f"{n} {words()}", "choices": [words() for _ in range(4)], "gold": n % 4}
        for n in range(rows)
    ]


def benchmark_of(tmp_path, rows, **settings):
    task = {"file": write_rows(tmp_path / "quiz.jsonl", rows), **settings}
    return read_benchmarks(EvaluateSettings(benchmarks=[task]))[0]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_batched_likelihoods_are_the_model_s_own_loss_on_each_text(family):
    model = tiny_model(family, initializer_range=0.5).eval()
    requests = [
        Continuation([5, 6, 7], 1),
        Continuation(list(range(9, 40)), 7),
        Continuation([3, 8], 1),
    ]
    for request, found in zip(requests, likelihoods(model, requests, int), strict=True):
        ids = torch.tensor([request.ids])
        labels = ids.clone()
        labels[0, : -request.targets] = -100
        expected = model(ids, labels=labels).loss.item() * request.targets
        assert found.nats == pytest.approx(expected, rel=1e-4)


def test_a_text_that_is_too_long_loses_its_start_and_never_its_answer(tokenizer):
    whole = encode(tokenizer, "pain " * 50 + "four ", "levain", None)
    cut = encode(tokenizer, "pain " * 50 + "four ", "levain", 16)
    assert cut == Continuation(whole.ids[-17:], whole.targets)
    assert tokenizer.decode(cut.ids[-cut.targets :]) == " levain"


def test_examples_are_other_rows_with_their_right_answers(tmp_path):
    rows = [{"question": q, "options": [f"{q}0", f"{q}1"], "correct": "B"} for q in "xyz"]
    texts = benchmark_of(tmp_path, rows, shots=2, delimiter=": ").texts(1)
    assert [ending for _, ending in texts] == ["y0", "y1"]
    assert texts[0][0] == texts[1][0]
    assert texts[0][0] in ("x: x1\n\nz: z1\n\ny: ", "z: z1\n\nx: x1\n\ny: ")


def test_a_completion_counts_only_as_an_exact_greedy_match(tmp_path, tokenizer):
    model = tiny_model()
    ids = torch.tensor([tokenizer.encode("pain four levain")])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(40):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    rows = [{"context": "pain", "continuation": end} for end in ("four levain", "four sel")]
    responses = respond(model.eval(), tokenizer, benchmark_of(tmp_path, rows), *NO_CAP)
    assert [response.correct for response in responses] == [True, False]


def test_the_caps_on_items_and_tokens_take_a_sample(tmp_path, model, tokenizer):
    benchmark = benchmark_of(tmp_path, quiz())
    assert score(model, tokenizer, benchmark, 7, 10**9).score.items == 7
    capped = respond(model, tokenizer, benchmark, None, 300)
    assert 1 <= len(capped) < 15 and capped[-1].index > 20


def test_a_core_bundle_gives_its_three_kinds_of_task(tmp_path, model, tokenizer):
    schema = [{"context_options": ["le pain", "le sel"], "continuation": "mie", "gold": 1}]
    tasks = {"quiz": quiz(8), "schema": schema, "end": [{"context": "a", "continuation": "b"}]}
    listed = []
    for name, rows in tasks.items():
        write_rows(tmp_path / "eval_data" / f"{name}.jsonl", rows)
        shots = [2 * (name == "quiz")]
        listed.append({"label": name, "dataset_uri": f"{name}.jsonl", "num_fewshot": shots})
    (tmp_path / "core.yaml").write_text(yaml.safe_dump({"icl_tasks": listed}))
    table = "Eval Task,Task Category,Random baseline\nquiz,a,25\nschema,b,50\nend,c,0\nunused,d,\n"
    (tmp_path / "eval_meta_data.csv").write_text(table)
    benchmarks = read_benchmarks(EvaluateSettings(core=str(tmp_path)))
    assert [benchmark.shots for benchmark in benchmarks] == [2, 0, 0]
    assert benchmarks[1].texts(0) == [("le pain ", "mie"), ("le sel ", "mie")]
    scores = [score(model, tokenizer, benchmark, *NO_CAP).score for benchmark in benchmarks]
    assert [(found.items, found.chance) for found in scores] == [(8, 0.25), (1, 0.5), (1, 0)]
    (tmp_path / "core.yaml").unlink()
    with pytest.raises(UserError, match="not a CORE bundle"):
        read_benchmarks(EvaluateSettings(core=str(tmp_path)))


def test_a_core_task_is_shuffled_cut_and_shown_its_examples_as_in_nanochat(tmp_path):
    rows = quiz(30)
    write_rows(tmp_path / "eval_data/quiz.jsonl", rows)
    task = {"label": "quiz", "dataset_uri": "quiz.jsonl", "num_fewshot": [3]}
    (tmp_path / "core.yaml").write_text(yaml.safe_dump({"icl_tasks": [task]}))
    (tmp_path / "eval_meta_data.csv").write_text("Eval Task,Random baseline\nquiz,25\n")
    (benchmark,) = read_benchmarks(EvaluateSettings(core=str(tmp_path), items=10))
    random.Random(1337).shuffle(rows)
    for place, row in enumerate(rows[:10]):
        shots = random.Random(1234 + place).sample(rows[:place] + rows[place + 1 : 10], 3)
        solved = "".join(f"{shot['query']} {shot['choices'][shot['gold']]}\n\n" for shot in shots)
        expected = [f"{solved}{row['query']} {choice}" for choice in row["choices"]]
        assert list(map("".join, benchmark.texts(place))) == expected


@pytest.mark.parametrize(
    ("texts", "scored"),
    [
        ([("sel ", "pain four"), ("sel ", "pain mie sel")], [" four", " mie sel"]),
        ([("pain four ", "mie"), ("sel four ", "mie")], [" four mie", " four mie"]),
        ([("pain four ", "mie sel")], [" mie sel"]),
    ],
)
def test_core_scores_what_follows_a_shared_start_or_else_the_shared_end(tokenizer, texts, scored):
    requests = encode_for_core(tokenizer, texts, None)
    assert [tokenizer.decode(r.ids[-r.targets :]) for r in requests] == scored
    assert {request.ids[0] for request in requests} == {tokenizer.eos_token_id}


def test_only_a_bundle_s_tasks_make_a_figure_called_core():
    scores = {"mine": Score(value=1, items=1, chance=0)}
    assert Metrics(scores=scores).core_label == "Centred score"
    scores["bundled"] = Score(value=0.5, items=1, chance=0, in_bundle=True)
    assert (Metrics(scores=scores).core_label, core_score(scores)) == ("CORE score", 0.5)


def test_the_core_score_is_the_mean_gain_over_chance():
    scores = {
        "guessed": Score(value=0.25, items=1, chance=0.25),
        "halfway": Score(value=0.75, items=1, chance=0.5),
        "harness": Score(value=1, items=1),
    }
    assert core_score(scores) == 0.25


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"query": "q", "choices": ["a", "b"], "gold": 2}, "2 is not an option's index"),
        ({"query": "q", "choices": "a, b", "gold": 0}, "list of two or more"),
        ({"query": "q", "choices": ["a", " "], "gold": 0}, "must be some text"),
        ({"text": "q"}, r"no query or question or context among its keys \(text\)"),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, row, message):
    with pytest.raises(UserError, match=f"quiz.jsonl line 3: .*{message}"):
        benchmark_of(tmp_path, [*quiz(2), row])


@pytest.mark.slow
def test_lm_evaluation_harness_runs_and_agrees_with_the_summed_rule(tmp_path, model, tokenizer):
    pytest.importorskip("lm_eval")
    benchmark = benchmark_of(tmp_path, quiz(), rule="sum")
    task = {
        "task": "theirs",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "quiz.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(task))
    settings = EvaluateSettings(harness=["theirs"], harness_folder=str(tmp_path))
    theirs = harness_scores(model, tokenizer, settings)["theirs"]
    ours, found = score(model, tokenizer, benchmark, *NO_CAP), theirs.score
    assert (found.metric, found.items, list(found.others)) == ("acc", 40, ["acc_norm"])
    assert found.value == ours.score.value
    assert list(theirs.rows.values()) == list(ours.rows.values())
    with pytest.raises(UserError, match="Did you mean theirs"):
        harness_scores(model, tokenizer, settings.model_copy(update={"harness": ["their"]}))
