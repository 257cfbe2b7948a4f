"""The push stage: hold the model to its gates, then publish it if a repository is named."""

import logging

from ...training.errors import GateError
from ...training.evaluation.gates import Verdict
from ...training.publishing.card import model_card
from ...training.publishing.upload import Receipt, publish
from ..runs.results import export_digest, read_results
from ..workspace.job import Job
from ..workspace.layout import Layout

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    layout, push = job.layout, job.settings.push
    results = read_results(job)
    _enforce(results.verdict, layout)
    if results.rounds_left or not push.repo:
        reason = "only the last of `fournee rounds` is" if push.repo else "push.repo is not set"
        log.info("Nothing is published, because %s.", reason)
        Receipt(pushed=False).write(layout.receipt)
        return
    if {results.metrics.export, results.generations.export} != {export_digest(layout)}:
        raise GateError(
            f"The model of {layout.name} has changed since it was tested, so nothing was "
            f"published. Run `fournee run {layout.name}` to test it."
        )
    card = model_card(results, layout.model)
    message = f"Publish {layout.name}, step {results.summary.exported_step}"
    receipt = publish(layout.model, card, push.repo, push.private, message)
    receipt.write(layout.receipt)
    log.info("Published to %s", receipt.url)


def _enforce(verdict: Verdict, layout: Layout) -> None:
    if verdict.blocking:
        failures = "".join(f"\n  {gate.name}: {gate.finding}" for gate in verdict.blocking)
        raise GateError(
            f"{layout.name} failed its gates, so nothing was published.{failures}\n"
            f"Read {layout.report.relative_to(layout.root)}, then train again or change `gates`."
        )
    for gate in verdict.failed:
        log.warning("The gate %s would stop a push: %s.", gate.name, gate.finding)
