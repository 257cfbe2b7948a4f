"""What a stage is handed."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from ...training.settings.experiment import Experiment
from .layout import Layout


@dataclass(frozen=True)
class Job:
    """One stage's view of an experiment. The working directory is the workspace."""

    layout: Layout
    settings: Experiment
    """As resolved: Hub revisions are commits, and `model.experiment` has become `model.name`."""
    resume: Path | None = None
    """The checkpoint that `--resume` named."""
    parent: str | None = None
    """The experiment that `model.experiment` named."""
    started: float = field(default_factory=time.monotonic, compare=False)
    """Taken before the stage's module is imported, as that time is billed too."""
