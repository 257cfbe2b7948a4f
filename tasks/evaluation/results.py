"""Gathers what the earlier stages found, and the verdict on it."""

from ...training.data.summary import DataSummary
from ...training.diagnosis.verdict import Verdict
from ...training.disk.digests import digest_of, file_digest
from ...training.evaluation.generation.results import Generations
from ...training.evaluation.results.metrics import Metrics
from ...training.exporting.results import CHECKS, Exports
from ...training.records import RunSummary
from ...training.reporting.results import Results
from ..workspace.inputs.contents import Contents
from ..workspace.job import Job
from ..workspace.layout import Layout


def read_results(job: Job) -> Results:
    layout = job.layout
    return Results(
        name=layout.name,
        parent=job.parent,
        settings=job.settings,
        data=DataSummary.read(layout.tokens / "summary.json"),
        summary=RunSummary.read(layout.summary),
        metrics=Metrics.read(layout.metrics),
        generations=Generations.read(layout.generations),
        exports=Exports.found_in(layout.export),
    )


def read_verdict(job: Job) -> Verdict | None:
    """None unless it was decided on the results and the gates as they are now."""
    if not job.layout.verdict.is_file():
        return None
    verdict = Verdict.read(job.layout.verdict)
    return verdict if verdict.grounds == grounds_of(job) else None


def grounds_of(job: Job) -> str:
    layout, settings = job.layout, job.settings.identity("report")
    settings.pop("push", None)
    files = (layout.summary, layout.metrics, layout.generations, layout.export / CHECKS)
    return digest_of([settings, [file_digest(file) for file in files if file.is_file()]])


def export_digest(layout: Layout) -> str:
    """Results carry it, so that those of one model can never open the gates to another."""
    return Contents(layout.root).digest(str(layout.model))
