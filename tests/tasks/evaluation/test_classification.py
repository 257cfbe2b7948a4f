import csv
import random
import re
from contextlib import chdir

import pytest

from fournee.tasks.evaluation.cached_models import encoder
from fournee.tasks.evaluation.classification import load_classifier
from fournee.tasks.evaluation.held_out import evaluation_of
from fournee.tasks.evaluation.models import exported_model
from fournee.tasks.evaluation.results import read_verdict
from fournee.tasks.evaluation.workload import evaluation_work
from fournee.training.data.tokens.tokenizer import load_tokenizer
from fournee.training.display.units import number
from fournee.training.evaluation.results.answers import Answers
from fournee.training.evaluation.results.metrics import Metrics
from fournee.training.planning.plan import Plan
from tests.finished import RESULTS, TRAINING, run_stages
from tests.workspaces import make_workspace

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("classifier")]

QUEUES = {"pain": "bread", "sel": "=salt", "eau": "<b>water"}
WRONG_LINES = {12, 47, 100}


def read_csv(path):
    """As the spreadsheet that saved the data would."""
    text = path.read_text()
    assert text.startswith("\ufeff")
    return list(csv.DictReader(text[1:].splitlines(), delimiter=";"))


def work_to_evaluate(job):
    return evaluation_work(job, Plan.read(job.layout.plan).method)["evaluate"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model_folder, chats_file):
    """Three lines of its training file have a wrong label, and so has the last test row."""
    data = {"source": "tickets.csv", "test_source": "test.csv"}
    train = {"steps": 120, "batch_size": 16, "lr": 3e-3}
    settings = {"data": data, "train": train, "checkpoint": {"every": 120}}
    root = tmp_path_factory.mktemp("classifier")
    workspace = make_workspace(root, tiny_model_folder, chats_file, tiny=settings)
    draw, words = random.Random(0), list(QUEUES)

    def write(name, lines, wrong, header="Meldung"):
        rows = (
            f"{draw.randrange(10**4)} {words[n % 3]};{QUEUES[words[(n + (n in wrong)) % 3]]}\n"
            for n in range(2, lines + 1)
        )
        (root / name).write_text(f"{header};Abteilung\n" + "".join(rows))

    write("tickets.csv", 121, WRONG_LINES)
    write("test.csv", 31, {31}, header="sep=;\nMeldung")  # Excel does not count that line
    job = run_stages(workspace, TRAINING)
    with chdir(workspace.root):
        forecast = work_to_evaluate(job)
        run_stages(workspace, RESULTS)
        yield workspace, job, forecast


def test_a_classifier_is_scored_beside_its_baselines(trained):
    _, job, _ = trained
    metrics = Metrics.read(job.layout.metrics)
    task, found = metrics.tasks["accuracy"], metrics.classification
    assert task.value == task.baselines["tfidf"] == found.accuracy == pytest.approx(29 / 30)
    assert set(task.baselines) == {"commonest", "few_shot", "tfidf"}
    assert (found.unaided.value, found.invented) == (found.accuracy, 0)
    assert (found.labels, found.calibration_rows) == (sorted(QUEUES.values()), 12)
    assert {reply.text for reply in Answers.read(job.layout.answers).base.replies} <= {
        *found.labels
    }


def test_tfidf_doing_as_well_is_said_and_does_not_hold_the_model_back(trained):
    _, job, _ = trained
    verdict = read_verdict(job)
    assert verdict.publish and verdict.headline.startswith("Better than its base.")
    assert "TF-IDF with a linear SVM does as well" in str(verdict)
    assert "TF-IDF with a linear SVM does as well" in job.layout.report.read_text(encoding="utf-8")


def test_wrong_rows_and_wrong_labels_are_listed_with_their_lines_as_text(trained):
    _, job, _ = trained
    (mistake,) = read_csv(job.layout.mistakes)
    assert [mistake[key] for key in ("file", "line", "row", "expected", "answer")] == [
        *("test.csv", "32", "31", "<b>water", "'=salt")
    ]
    assert {int(row["line"]) for row in read_csv(job.layout.suspects)[:3]} == WRONG_LINES
    page = job.layout.report.read_text(encoding="utf-8")
    assert "test.csv line 32 (row 31)" in page and "tickets.csv line 47<" in page
    assert "<b>water" not in page


def test_a_threshold_as_shown_selects_the_rows_that_the_report_counts(trained):
    _, job, _ = trained
    written = [
        float(number(one)) for one in Answers.read(job.layout.answers).classifier.confidences
    ]
    assert written == Answers.read(job.layout.answers).classifier.confidences
    at_95, _ = Metrics.read(job.layout.metrics).classification.coverage
    assert sum(one >= float(number(at_95.threshold)) for one in written) == at_95.rows


def test_the_loaded_classifier_gives_the_evaluated_confidences_with_or_without_metrics(trained):
    _, job, _ = trained
    answers, tokenizer = Answers.read(job.layout.answers), load_tokenizer(job.layout.tokenizer)
    model, encode = exported_model(job, job.layout.model), encoder(job, tokenizer)
    classifier = load_classifier(job, model, tokenizer)
    found = classifier.predict([encode(row.prompt) for row in answers.rows])
    assert [one.label for one in found] == [reply.text for reply in answers.tuned.replies]
    assert [one.confidence for one in found] == pytest.approx(
        answers.classifier.confidences, abs=1e-3
    )
    aside = job.layout.metrics.rename(job.layout.metrics.with_suffix(".aside"))
    try:
        assert load_classifier(job, model, tokenizer).temperature == classifier.temperature
    finally:
        aside.rename(job.layout.metrics)


def test_a_forecast_shows_no_progress_of_work_that_is_cached(trained, caplog):
    with caplog.at_level("INFO", "fournee"):
        work_to_evaluate(trained[1])
    assert "scoring labels" not in caplog.text


def test_the_base_is_shown_each_label_and_its_work_is_cached(trained, monkeypatch):
    workspace, job, forecast = trained
    tokenizer = load_tokenizer(job.layout.tokenizer)
    prompts = evaluation_of(job, tokenizer).few_shot_prompts(encoder(job, tokenizer))
    assert all({"salt", "bread"} <= set(re.findall(r"\w+", tokenizer.decode(p))) for p in prompts)
    assert forecast.read_tokens - work_to_evaluate(job).read_tokens > max(map(len, prompts))
    monkeypatch.setattr("fournee.tasks.evaluation.cached_models.base_model", pytest.fail)
    run_stages(workspace, ["evaluate", "report"])
