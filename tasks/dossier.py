"""Gathers what the earlier stages found, for the report and the push."""

from ..training.data.summary import DataSummary
from ..training.evaluation.metrics import Metrics
from ..training.generation.results import Generations
from ..training.records import RunSummary
from ..training.reporting.dossier import Dossier
from .job import Job


def read_dossier(job: Job) -> Dossier:
    layout = job.layout
    return Dossier(
        name=layout.name,
        settings=job.settings,
        data=DataSummary.read(layout.tokens / "summary.json"),
        summary=RunSummary.read(layout.summary),
        metrics=Metrics.read(layout.metrics),
        generations=Generations.read(layout.generations),
    )
