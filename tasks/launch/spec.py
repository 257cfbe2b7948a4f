"""The launch spec: one file that configures a stage's ranks and the nodes that join it."""

import shutil
import uuid
from pathlib import Path
from typing import Self

from ...training.disk.stored import StoredRecord
from ..workspace.job import Job
from ..workspace.layout import Layout

SPEC_VARIABLE = "FOURNEE_LAUNCH"
"""Set for the ranks that Fournée starts: the path of their spec."""


def spec_path(layout: Layout) -> Path:
    return layout.state / "launch" / "spec.json"


class LaunchSpec(StoredRecord):
    """One launch of one stage."""

    id: str
    stage: str
    name: str
    nodes: int
    processes: int  # on each machine
    device: str
    timeout_seconds: float
    resume: Path | None = None
    address: tuple[str, int] | None = None  # where other machines join

    @classmethod
    def new(cls, job: Job, stage: str, nodes: int, processes: int, device: str) -> Self:
        shutil.rmtree(spec_path(job.layout).parent / "exits", ignore_errors=True)
        return cls(
            id=uuid.uuid4().hex,
            stage=stage,
            name=job.layout.name,
            nodes=nodes,
            processes=processes,
            device=device,
            timeout_seconds=job.settings.hardware.timeout_seconds,
            resume=job.resume,
        )

    @property
    def path(self) -> Path:
        """Relative to the workspace, which each machine may have mounted elsewhere."""
        return spec_path(Layout(Path(), self.name))

    @property
    def exit_reports(self) -> Path:
        """The folder for the ranks' exit reports."""
        return self.path.parent / "exits" / self.id

    @property
    def timeout(self) -> str:
        """The timeout, as error messages name it."""
        return f"hardware.timeout_seconds ({self.timeout_seconds:g})"
