import json
from contextlib import chdir

import pytest
from typer.testing import CliRunner

from fournee.cli.app import app
from fournee.tasks.evaluation.generation_tests import generation_suite
from fournee.training.data.splits.rows import read_rows
from fournee.training.data.store import TokenStore
from fournee.training.data.tokens.tokenizer import load_tokenizer
from fournee.training.evaluation.generation.results import Generations
from fournee.training.evaluation.generation.suite import forbidden_markers
from fournee.training.records import Answer
from tests.finished import ANSWER, RESULTS, TRAINING, finished_workspace, run_stages
from tests.tiny import chats
from tests.training.data.samples import write


def results(workspace, name="tiny"):
    return Generations.read(workspace.layout(name).generations)


def failed(attempt):
    return [check.name for check in attempt.checks if not check.passed]


def test_with_no_tests_held_out_prompts_get_the_built_in_checks(tmp_path_factory):
    found = results(finished_workspace(tmp_path_factory))
    assert (found.held_out, found.total, found.passed, found.base_passed) == (True, 6, 6, 0)
    for test in found.tests:
        assert test.tuned.text == test.reference == ANSWER
        assert "stops" in failed(test.base)
        assert not test.seen_in_training


def test_the_user_s_tests_are_checked_and_a_training_prompt_is_flagged(tmp_path_factory):
    workspace = finished_workspace(tmp_path_factory)
    known = next(iter(read_rows(workspace.layout().rows, "train"))).messages[0]["content"]
    tests = [{"prompt": known, "exact": ANSWER}, {"prompt": "Répète 500: sel", "contains": "sel"}]
    run_stages(workspace, ["generate"], [f"generate.tests={json.dumps(tests)}"])
    found = results(workspace)
    assert (found.held_out, found.passed) == (False, 1)
    assert [failed(test.tuned) for test in found.tests] == [[], ["contains"]]
    assert [test.seen_in_training for test in found.tests] == [True, False]


WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {}}}
LONG = " ".join(f"pain {n}" for n in range(12))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "train"),
    [
        ({"completion": LONG}, {}),
        ({"completion": LONG, "tools": [WEATHER]}, {}),
        ({"answer": "3"}, {"rewards": ["exact_match"], "sampling": {"max_new_tokens": 40}}),
    ],
    ids=["long answers", "tools", "rewards"],
)
def test_stopping_is_always_tested_with_room_for_the_data_s_answers(tmp_path_factory, row, train):
    data = {"source": "rows.jsonl", "max_length": 256, "test_size": 2, "validation_size": 0}
    workspace = finished_workspace(tmp_path_factory, data=data, train=train)
    write(workspace.root / "rows.jsonl", [{"prompt": f"sel {n}"} | row for n in range(9)])
    job = run_stages(workspace, ["download", "tokenizer", "tokenize"])
    tokenizer = load_tokenizer(job.layout.tokenizer)
    with chdir(workspace.root):
        suite = generation_suite(job, tokenizer)
    assert suite.max_new_tokens >= 2 * max(40, len(tokenizer.encode(LONG)) * (not train))
    assert [case.tools for case in suite.cases] == [row.get("tools")] * 2
    endless = Answer(text="pain", ids=[7], stopped=False)
    assert [failed(marked) for marked in suite.mark([endless] * 2)] == [["stops"]] * 2


def test_chat_answers_each_line_of_input(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(finished_workspace(tmp_path_factory).root)
    result = CliRunner().invoke(app, ["chat", "tiny"], input="Répète 1: sel\n/new\nRépète 2: mie\n")
    assert result.stdout.splitlines() == [ANSWER, ANSWER], result.exception


def test_rejection_sampling_writes_each_prompt_s_best_answer_as_training_data(tmp_path_factory):
    rounds = {"scorer": "score.py:reward", "prompts": "prompts.jsonl", "temperature": 0.3}
    workspace = finished_workspace(tmp_path_factory, rounds=rounds | {"candidates": 3})
    rows = [
        {"prompt": f"Répète {n}: eau", "wanted": word} for n, word in enumerate(["pain", "riz"])
    ]
    (workspace.root / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (workspace.root / "score.py").write_text("reward = lambda answer, row: row['wanted'] in answer")
    run_stages(workspace, ["generate", "report"], ["rounds.min_reward=1"])
    (kept,) = map(json.loads, workspace.layout().samples.read_text().splitlines())
    assert [turn["content"] for turn in kept["messages"]] == ["Répète 0: eau", ANSWER]
    (first,) = results(workspace).rounds
    assert (first.number, first.sampled, first.kept, first.mean_reward) == (0, 6, 1, 0.5)
    assert "Mean reward" in workspace.layout().report.read_text()


@pytest.mark.slow
def test_a_plain_text_model_need_not_stop_and_may_write_the_tags_it_was_taught(tmp_path_factory):
    workspace = finished_workspace(tmp_path_factory)
    lines = (f"[W]{question['content']}\n" for question, _ in chats())
    (workspace.root / "lines.txt").write_text("".join(lines), encoding="utf-8")
    plain = {
        "model": {"depth": 1},
        "tokenizer": {"vocab_size": 300, "special_tokens": ["[W]", "[UNUSED]"]},
        "data": {"source": "lines.txt", "documents": "line"},
    }
    workspace.write_params(plain=plain)
    layout = run_stages(workspace, (*TRAINING, *RESULTS, "push"), name="plain").layout
    for test in results(workspace, "plain").tests:
        assert test.prompt.startswith("[W]")
        assert [check.name for check in test.tuned.checks] == ["not empty", "no loop", "no leak"]
    tokenizer, train = load_tokenizer(layout.tokenizer), TokenStore(layout.tokens / "train")
    markers = forbidden_markers(tokenizer, train, frame=[])
    assert "[UNUSED]" in markers and "[W]" not in markers
