"""What a stage is handed."""

from dataclasses import dataclass
from pathlib import Path

from ..training.settings.experiment import Experiment
from .layout import Layout


@dataclass(frozen=True)
class Job:
    """One stage's view of an experiment. The working directory is the workspace."""

    layout: Layout
    settings: Experiment
    """As resolved: Hub revisions are commits, and `model.experiment` has become `model.name`."""
    resume: Path | None = None
    """The checkpoint that `--resume` named."""
