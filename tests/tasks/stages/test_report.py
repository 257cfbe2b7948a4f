import csv
import json
import math
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from fournee.tasks.workspace.bookkeeping.spending import Spending
from fournee.training.evaluation.generation.results import Generations
from fournee.training.evaluation.results.metrics import Metrics
from fournee.training.planning.plan import Plan
from fournee.training.records import Event, History
from tests.finished import ANSWER, finished_workspace, run_stages

MARKUP = '</div><script>alert(1)</script><img src="x"> {{ 7 * 7 }} &amp;'
SECRET = 'a&b<"dummy-secret'


class Page(HTMLParser):
    def __init__(self, workspace):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(workspace.layout().report.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def workspace(tmp_path_factory):
    return finished_workspace(tmp_path_factory)


def test_the_report_tells_the_whole_run_and_needs_nothing_else(workspace):
    page = Page(workspace)
    for part in (
        "Ready to publish",
        "6 of 6",
        ANSWER,
        "Forecast against actual",
        "chats.jsonl",
        "attention kernel was",
    ):
        assert part in page.text
    assert "One test that now passes" in page.text and "polyline" in page.tags
    assert not {"script", "link"} & page.tags and not {"src", "href"} & page.attributes
    assert "url(" not in page.text and "@import" not in page.text


@pytest.mark.parametrize(
    ("form", "reference", "is_shown"),
    [("labels", "billing", False), ("labels", ANSWER, True), (None, "Other words.", True)],
)
def test_a_wrong_label_is_not_shown_as_a_success(workspace, form, reference, is_shown):
    layout = workspace.layout()
    Metrics.read(layout.metrics).model_copy(update={"answer_form": form}).write(layout.metrics)
    generations = Generations.read(layout.generations)
    tests = [test.model_copy(update={"reference": reference}) for test in generations.tests]
    generations.model_copy(update={"tests": tests}).write(layout.generations)
    run_stages(workspace, ["report"])
    text = Page(workspace).text
    assert ("One test that now passes" in text) == is_shown
    assert "✓ well formed" in text and "✓ passes" not in text


def test_the_bill_sets_each_stage_s_forecast_beside_what_was_spent(workspace, monkeypatch):
    plan = Plan.read(workspace.layout().plan)
    stages = {"train": 1800.0, "evaluate": 1800.0, "push": 99.0}
    plan.model_copy(update={"stages": stages}).write(workspace.layout().plan)
    spent = Spending(seconds={"download": 99, "train": 1800, "evaluate": 3600})
    monkeypatch.setattr("fournee.tasks.stages.report.read_spending", lambda layout: spent)
    run_stages(workspace, ["report"], ["cost.per_hour=2"])
    assert "Cost$2.00$3.00+50%" in Page(workspace).text


def test_the_curves_have_one_row_a_step(workspace):
    with workspace.layout().curves.open() as file:
        rows = list(csv.DictReader(file))
    history = History.read(workspace.layout().history)
    assert [float(row["loss"]) for row in rows if row["loss"]] == [s.loss for s in history.steps]
    assert float(rows[-1]["validation_loss"]) == history.validations[-1].loss


def test_text_from_data_stays_text_and_no_secret_or_path_shows(workspace, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    layout = workspace.layout()
    history = History.read(layout.history)
    history.events.append(Event(step=3, kind="rollback", message=f"event {MARKUP}"))
    history.write(layout.history)
    tests = [{"prompt": f"<b>{SECRET}", "contains": MARKUP}]
    overrides = [f"generate.tests={json.dumps(tests)}", f"model.name={workspace.root}/model"]
    run_stages(
        workspace, ["generate", "report"], [*overrides, f"push.description={json.dumps(SECRET)}"]
    )
    page = Page(workspace)
    assert f"event {MARKUP}" in page.text and f"lacks “{MARKUP}”" in page.text
    assert not {"script", "img"} & page.tags
    assert "dummy-secret" not in page.text and str(workspace.root) not in page.text


def test_a_run_that_diverged_still_gets_a_report_with_its_diagnosis(workspace):
    layout = workspace.layout()
    history = History.read(layout.history)
    broken = {"loss": math.nan, "grad_norm": math.inf, "applied": False}
    history.steps[10:] = [step.model_copy(update=broken) for step in history.steps[10:]]
    history.write(layout.history)
    Metrics(loss=math.nan, base_loss=5, perplexity=math.inf, split="test").write(layout.metrics)
    run_stages(workspace, ["report"])
    text = Page(workspace).text
    assert "Held back" in text and "Held-out loss is nan" in text and "Diagnosis:" in text


@pytest.mark.slow
def test_the_report_and_push_stages_import_no_torch():
    script = (
        "import sys; from fournee.tasks.stages import report, push; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
