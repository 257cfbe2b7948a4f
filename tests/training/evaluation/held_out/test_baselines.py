import json
import tarfile
from pathlib import Path, PurePath

import pytest

from fournee.training.data.row import Row
from fournee.training.evaluation.generation.results import Generations
from fournee.training.evaluation.held_out.answer_form import answer_form
from fournee.training.evaluation.held_out.baselines import FewShot, commonest_answer
from fournee.training.evaluation.held_out.examples import example_of
from fournee.training.evaluation.results.answers import Answers, ModelResults
from fournee.training.evaluation.results.metrics import Metrics
from fournee.training.scoring.metric import load_metric
from tests.training.data.samples import assistant, user

STORED = Path(__file__).parents[3] / "release" / "stored"
CALL = {"type": "function", "function": {"name": "bake", "arguments": {"minutes": 20}}}
PROSE = "It rises because the yeast gives off gas, batch {}."


def sample(answers, opening=()):
    turns = (assistant(a) if isinstance(a, str) else assistant("", **a) for a in answers)
    return [example_of(Row("", [*opening, user(f"q{n}"), turn])) for n, turn in enumerate(turns)]


def contents(chat, tools=None):
    """Stands for a template, with a token a turn."""
    return [turn["content"] for turn in chat]


@pytest.mark.parametrize(
    ("answers", "form"),
    [
        (["card_arrival", "refund", "refund"] * 9, "labels"),
        (["a card that has not come", "a refund that is late"] * 9, "labels"),
        (["0", "1", "2"] * 9, "labels"),
        (["正面", "负面"] * 9, "labels"),
        ([str(n * 37) for n in range(9)] * 3, "numbers"),
        ([json.dumps({"n": n}) for n in range(30)], "JSON"),
        (['```json\n{"ok": true}\n```', '{"ok": false}'] * 9, "JSON"),
        ([f"SELECT name FROM loaves WHERE id = {n}" for n in range(30)], "SQL"),
        ([f"Baker no{n}" for n in range(30)], "short answers"),
        ([{"tool_calls": [CALL]}] * 8 + ["I have no tool for that, I fear."] * 2, "tool calls"),
        ([{"tool_calls": [CALL]}, *map(PROSE.format, range(2))] * 5, None),
        (list(map(PROSE.format, range(30))), None),
        (["We open at nine.", "We close at five."] * 9, None),
        (["yes", "no"] * 10 + list(map(PROSE.format, range(10))), None),
        ([f"面包发起来是因为酵母产生了气体，第{n}批" for n in range(30)], None),
        ([], None),
    ],
)
def test_one_narrow_form_of_answer_is_told_from_a_general_assistant_s(answers, form):
    assert answer_form(sample(answers)) == form


@pytest.mark.parametrize(
    ("metric", "answers", "commonest"),
    [
        ("exact_match", ["rye", "oat", "oat", "spelt"], "oat"),
        ("final_number", ["2 and 1\n#### 3", "4 and 1\n#### 5", "3 and 2\n#### 5"], "#### 5"),
    ],
)
def test_the_commonest_answer_is_the_commonest_as_the_metric_reads_it(metric, answers, commonest):
    assert commonest_answer(sample(answers), load_metric(metric, "")).endswith(commonest)


def test_the_shots_show_each_label_once_after_the_system_prompt():
    labels, system = [f"label{n}" for n in range(8)], {"role": "system", "content": "Sort it."}
    rows = sample(labels + labels[:2] * 5, [system])
    chat = FewShot.of(rows, True, contents, room=99).ids(rows[-1], contents)
    assert (chat[0], chat[-1], sorted(chat[2::2])) == ("Sort it.", "q17", labels)
    assert len(FewShot.of(rows, False, contents, room=99).shots) == 5


def test_the_shots_never_push_a_question_out_of_the_model_s_context():
    rows = sample("abcdef")
    few_shot = FewShot.of(rows, False, contents, room=7)
    (longer,) = sample("a", [user("Hello"), assistant("Hi")])
    assert len(few_shot.shots) == 3
    assert few_shot.ids(longer, contents) == ["q1", "b", "q0", "a", "Hello", "Hi", "q0"]
    assert FewShot.of(rows, False, contents, room=2) is None


def result(tuned, copies=(), **rivals):
    def findings(scores):
        return ModelResults(tasks={"accuracy": {str(n): score for n, score in enumerate(scores)}})

    answers = Answers(
        tuned=findings(tuned),
        base=findings([0] * len(tuned)),
        baselines={name: findings(scores) for name, scores in rivals.items()},
        near_copies=list(map(str, copies)),
    )
    return Metrics.model_validate_json(answers.metrics().model_dump_json()).tasks["accuracy"]


def test_beating_a_base_that_was_never_told_the_task_is_no_gain_over_the_best_baseline():
    task = result([1] * 12 + [0] * 28, commonest=[1] * 10 + [0] * 30, few_shot=[1] * 30 + [0] * 10)
    assert (task.outcome, task.baselines) == ("better", {"commonest": 0.25, "few_shot": 0.75})
    assert (task.best_baseline, task.over_baselines["few_shot"].outcome) == ("few_shot", "worse")


def test_near_copies_are_scored_apart_unless_too_few_other_rows_remain():
    task = result([1] * 20 + [0] * 10, copies=range(20), commonest=[0] * 25 + [1] * 5)
    assert (task.value, task.items, task.baselines) == (0, 10, {"commonest": 0.5})
    assert (task.near_copies.value, task.near_copies.items, task.rests_on_copies) == (1, 20, False)
    task = result([1] * 20 + [0] * 2, copies=range(20))
    assert (task.items, task.rests_on_copies) == (22, True)


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_the_results_of_earlier_releases_open_with_no_baselines(release, tmp_path):
    records = {"metrics.json": Metrics, "generations.json": Generations, "answers.json": Answers}
    with tarfile.open(STORED / release / "finished.tar.xz") as archive:
        names = [name for name in archive.getnames() if "outputs/" in name]
        files = {PurePath(name).name: name for name in names if PurePath(name).name in records}
        for file, name in files.items():
            (tmp_path / file).write_bytes(archive.extractfile(name).read())
    found = {file: records[file].read(tmp_path / file) for file in files}
    metrics, generations = found["metrics.json"], found["generations.json"]
    assert metrics.loss > 0 and len(metrics.table()) > 1 and metrics.answer_form is None
    assert all(
        task.best_baseline == "base" and not task.baselines for task in metrics.tasks.values()
    )
    assert len(generations.tests) == generations.total > 0
    if answers := found.get("answers.json"):
        assert answers.metrics().tasks.keys() == metrics.tasks.keys()
