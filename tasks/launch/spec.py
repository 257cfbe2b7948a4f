"""What a launching stage tells its ranks, and the machines that join it: one file."""

import shutil
import uuid
from pathlib import Path
from typing import Self

from fournee.training.disk.stored import StoredRecord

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
        shutil.rmtree(spec_path(job.layout).parent / "endings", ignore_errors=True)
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
        """From the workspace, which each machine may have mounted in another place."""
        return spec_path(Layout(Path(), self.name))

    @property
    def endings(self) -> Path:
        """The folder in which the ranks report."""
        return self.path.parent / "endings" / self.id

    @property
    def timeout(self) -> str:
        """For messages."""
        return f"hardware.timeout_seconds ({self.timeout_seconds:g})"
