"""Gathers what the earlier stages found, for the report and the push."""

from ...training.data.summary import DataSummary
from ...training.evaluation.metrics import Metrics
from ...training.exporting.results import Exports
from ...training.generation.results import Generations
from ...training.records import RunSummary
from ...training.reporting.results import Results
from ..workspace.contents import Contents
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


def export_digest(layout: Layout) -> str:
    """Results carry it, so that those of one model can never open the gates to another."""
    return Contents(layout.root).digest(str(layout.model))
