"""One decision, which the report, the doctor, the card and the push all follow."""

import html
import json
import re
from contextlib import suppress

import pytest
import yaml
from typer.testing import CliRunner

from fournee.cli.app import app
from fournee.tasks.preflight.publishable import refuse_unpublishable
from fournee.training.diagnosis.verdict import Verdict
from fournee.training.errors import GateError, UserError
from fournee.training.evaluation.generation.results import Generations
from fournee.training.evaluation.results.metrics import Metrics
from fournee.training.records import RunSummary
from tests.finished import run_stages
from tests.training.diagnosis.results import scored

pytestmark = pytest.mark.slow

REPO = "baker/loaf"
PUSH = f"push.repo={REPO}"
GOOD, GUESSING, WORSE = scored(180), scored(41), scored(60, base=150)

# What was measured, the overrides, whether to publish, and the doctor's finding.
CASES = {
    "a good assistant": ({"tasks": GOOD}, [], True, None),
    "a good specialist": ({"tasks": GOOD, "answer_form": "labels", "drift": 3}, [], True, None),
    "a forgetful assistant": ({"tasks": GOOD, "drift": 3}, [], False, "high_drift"),
    "drift that is allowed": ({"tasks": GOOD, "drift": 3}, ["gates.max_drift=4"], True, None),
    "a guesser": ({"tasks": GUESSING, "answer_form": "labels"}, [], False, "undertrained"),
    "a guesser with another gate off": (
        {"tasks": GUESSING, "answer_form": "labels"},
        ["gates.beats_base=false"],
        False,
        "undertrained",
    ),
    "worse answers at a lower loss": ({"tasks": WORSE}, [], False, "worse_than_base"),
    "worse, and overruled": ({"tasks": WORSE}, ["gates.beats_base=false"], True, "worse_than_base"),
    "a limit of the user's": ({"tasks": GOOD}, ["gates.max_loss=0"], False, "undertrained"),
}


def plant(workspace, **measured):
    """As if a model of a billion parameters had been measured so."""
    layout = workspace.layout()
    usual = dict(Metrics.read(layout.metrics)) | {"answer_form": None, "drift": 0.01}
    Metrics(**usual | measured).write(layout.metrics)
    summary = RunSummary.read(layout.summary)
    method = summary.method.model_copy(update={"parameters": 10**9})
    summary.model_copy(update={"method": method}).write(layout.summary)


def doctor(*options):
    result = CliRunner().invoke(app, ["doctor", "tiny", *options])
    assert result.exit_code == 0, result.exception
    return result.stdout


def report_text(workspace):
    page = workspace.layout().report.read_text(encoding="utf-8")
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())


@pytest.mark.parametrize(("measured", "overrides", "publish", "kind"), CASES.values(), ids=CASES)
def test_the_report_the_doctor_and_the_push_cannot_disagree(
    workspace, hub, measured, overrides, publish, kind
):
    plant(workspace, **measured)
    usual_rate = ["train.lr=1e-5"]
    with suppress(GateError):
        run_stages(workspace, ["report", "push"], [PUSH, *usual_rate, *overrides])
    stored = workspace.read("outputs/tiny/verdict.json")
    assert (stored["publish"], stored["format"]) == (publish, 1) and stored["reasons"]
    assert (REPO in hub.repos) == publish
    report = report_text(workspace)
    assert stored["headline"] in report and stored["headline"] in " ".join(doctor().split())
    assert ("Ready to publish" in report, "Held back" in report) == (publish, not publish)
    found = json.loads(doctor("--json"))
    assert found == stored["diagnosis"] and (found and found["kind"]) == kind
    assert ("is healthy" in doctor()) == ("found nothing wrong" in report) == (kind is None)
    if publish:
        card = hub.repos[REPO].files["README.md"].decode()
        assert stored["headline"] in card
        assert ("specialist" in card) == ("specialist" in report) == ("answer_form" in measured)


def test_with_nowhere_to_publish_only_a_gate_of_the_user_s_fails_the_run(workspace, hub):
    plant(workspace, tasks=WORSE)
    run_stages(workspace, ["report", "push"], ["gates.max_loss=99"])
    assert not Verdict.read(workspace.layout().verdict).publish
    assert workspace.read("outputs/tiny/push.json")["pushed"] is False
    with pytest.raises(GateError, match=r"Worse than its base\. Held back\.\n  beats_base: "):
        run_stages(workspace, ["report", "push"], ["gates.beats_base=true"])


def test_a_verdict_on_other_results_or_gates_publishes_nothing(workspace, hub):
    with pytest.raises(GateError, match="changed since its verdict"):
        run_stages(workspace, ["push"], [PUSH, "gates.max_loss=0"])
    tests = Generations.read(workspace.layout().generations)
    tests.model_copy(update={"passed": 0}).write(workspace.layout().generations)
    with pytest.raises(GateError, match="changed since its verdict"):
        run_stages(workspace, ["push"], [PUSH])
    assert hub.requests == []
    assert "Ready" not in doctor() and "is healthy" not in doctor()


NOTHING_HELD_OUT = ["data.test_size=0", "data.validation_size=0"]
DISTILLING = ["data.source=prompts.jsonl", "train.teacher=model"]


@pytest.mark.parametrize(
    ("data", "gates", "message", "remedy"),
    [
        (DISTILLING, [PUSH], "beats_base needs a score", "evaluate.metrics=[valid_json]"),
        (DISTILLING, [PUSH], "or set gates.beats_base: false", "gates.beats_base=false"),
        (DISTILLING, ["gates.max_loss=1"], "max_loss needs a held-out loss", "gates.max_loss=null"),
        (NOTHING_HELD_OUT, [PUSH], "beats_base needs held-out rows", "data.test_size=4"),
        (["data.test_size=3"], ["gates.min_gains={loss: 0}"], "interval", "data.test_size=6"),
        ([], ["gates.min_scores={preference_accuracy: 0.5}"], "pairs", "gates.min_scores=null"),
        (
            ["evaluate.metrics=[]"],
            ["gates.beats_commonest=true"],
            "metric",
            "evaluate.metrics=chrf",
        ),
    ],
)
def test_a_gate_with_nothing_to_measure_is_refused_before_training_and_the_advice_works(
    workspace, data, gates, message, remedy
):
    rows = (json.dumps({"prompt": f"sel {n}"}) for n in range(40))
    (workspace.root / "prompts.jsonl").write_text("\n".join(rows))
    stages = ["download", "tokenizer", "tokenize"]
    refuse_unpublishable(run_stages(workspace, stages, data))
    with pytest.raises(UserError, match=message):
        refuse_unpublishable(workspace.job(overrides=[*data, *gates]))
    refuse_unpublishable(run_stages(workspace, stages, [*data, *gates, remedy]))


def test_a_floor_under_a_perplexity_is_refused_before_training(workspace):
    pytest.importorskip("lm_eval")
    (workspace.root / "tasks").mkdir()
    task = {
        "task": "prose",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(workspace.root / "chats.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "prompt",
        "metric_list": [{"metric": "word_perplexity"}],
    }
    (workspace.root / "tasks" / "prose.yaml").write_text(yaml.safe_dump(task))
    harness = "evaluate={harness: [prose], harness_folder: tasks}"
    with pytest.raises(UserError, match=r"lower is better: move it to gates\.max_scores"):
        refuse_unpublishable(workspace.job(overrides=[harness, "gates.min_scores={prose: 0.4}"]))
    with pytest.raises(UserError, match=r"min_gains\.prose needs a score for each item"):
        refuse_unpublishable(workspace.job(overrides=[harness, "gates.min_gains={prose: 0}"]))
    refuse_unpublishable(workspace.job(overrides=[harness, "gates.max_scores={prose: 20}"]))
