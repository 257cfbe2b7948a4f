"""The report stage: the verdict, one page about the run, and its curves for `dvc plots`."""

import logging

from ...training.diagnosis.past_run import PastRun
from ...training.diagnosis.verdict import decide
from ...training.disk.files import write_atomically
from ...training.evaluation.generation.cases import own_tests
from ...training.evaluation.results.answers import Answers
from ...training.images.markers import OBJECT
from ...training.images.store import open_images
from ...training.planning.plan import Plan
from ...training.records import History
from ...training.reporting.curves import curves_table
from ...training.reporting.report import report_page
from ...training.reporting.results import Results
from ...training.tracking.messages import EvaluationScores
from ...training.tracking.trackers import sending_scores
from ..evaluation.results import grounds_of, read_results
from ..runs.past_runs import read_answers, run_folder
from ..workspace.bookkeeping.spending import read_spending
from ..workspace.job import Job

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    layout, results = job.layout, read_results(job)
    values = {}
    for name, task in results.metrics.tasks.items():
        key = f"test_{name.rpartition('/')[2]}"
        values |= {key: task.value, f"{key}_base": task.base}
    scores = EvaluationScores(step=results.summary.steps, values=values)
    with sending_scores(job.settings, layout.name, run_folder(layout).name, layout.state, scores):
        _write_report(job, results)


def _write_report(job: Job, results: Results) -> None:
    layout = job.layout
    history, answers = History.read(layout.history), read_answers(layout) or Answers()
    trained = PastRun(
        name=layout.name,
        settings=job.settings,
        history=history,
        account=results.summary,
        metrics=results.metrics,
        answers=answers,
        generations=results.generations,
        exports=results.exports,
    )
    verdict = decide(trained, results.metrics, results.rounds_left, grounds_of(job))
    verdict.write(layout.verdict)
    write_atomically(layout.curves, curves_table(history))
    open_images(layout.rows)
    if not results.generations.held_out and any(
        OBJECT in test.prompt for test in results.generations.tests
    ):
        own_tests(job.settings.generate)  # which reads their images
    plan, spent = Plan.read(layout.plan), read_spending(layout).seconds
    write_atomically(layout.report, report_page(results, verdict, history, plan, answers, spent))
    log.info("The report is %s", layout.report.relative_to(layout.root))
