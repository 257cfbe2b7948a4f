"""The report stage: one page about the run, and its curves for `dvc plots`."""

import logging

from ...training.evaluation.answers import Answers
from ...training.files import write_atomically
from ...training.planning.plan import Plan
from ...training.records import History
from ...training.reporting.curves import curves_table
from ...training.reporting.report import report_page
from ..runs.past_runs import read_answers
from ..runs.results import read_results
from ..workspace.job import Job
from ..workspace.spending import read_spending

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    layout = job.layout
    history = History.read(layout.history)
    write_atomically(layout.curves, curves_table(history))
    answers, spent = read_answers(layout) or Answers(), read_spending(layout).seconds
    page = report_page(read_results(job), history, Plan.read(layout.plan), answers, spent)
    write_atomically(layout.report, page)
    log.info("The report is %s", layout.report.relative_to(layout.root))
