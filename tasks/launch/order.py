"""What a launching stage tells its ranks, and what they tell it in return: files in one folder."""

import shutil
import uuid
from pathlib import Path
from typing import Self

from ...training import errors
from ...training.errors import FourneeError, Paused, Stopped, TransientError
from ...training.stored import StoredRecord
from ..workspace.job import Job
from ..workspace.layout import Layout

VARIABLE = "FOURNEE_LAUNCH"
"""Set for the ranks that Fournée starts: the path of their order."""
STOPPED = "Stopped by a signal. The same command goes on."


def order_path(layout: Layout) -> Path:
    return layout.state / "launch" / "order.json"


class Order(StoredRecord):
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
        shutil.rmtree(order_path(job.layout).parent / "endings", ignore_errors=True)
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

    def endings(self, path: Path) -> Path:
        """The folder in which ranks report, given the order's own path."""
        return path.parent / "endings" / self.id


class Ending(StoredRecord):
    """How a rank or a machine ended."""

    kind: str | None = None  # a class of training.errors; None for success
    message: str = ""
    second_hand: bool = False  # it only saw another one fail

    @classmethod
    def of(cls, error: FourneeError) -> Self:
        known = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return cls(kind=known.__name__, message=str(error))

    @property
    def weight(self) -> int:
        """A failure explains more than the stops and lost connections that follow from it."""
        order = (None, Stopped.__name__, Paused.__name__, "second hand", TransientError.__name__)
        kind = "second hand" if self.second_hand else self.kind
        return order.index(kind) if kind in order else len(order)


def cause_of_end(folder: Path, signalled: bool = False) -> FourneeError | None:
    """The error that best explains the endings in `folder`; None if the ranks finished."""
    endings = [Ending.read(path) for path in sorted(folder.glob("[!.]*.json"))]
    silence = Ending(kind=TransientError.__name__, message="The ranks ended without a word.")
    cause = max(endings, key=lambda ending: ending.weight, default=silence)
    if cause.kind is None and not (folder / "rank-0.json").exists():
        cause = silence
    if signalled and cause.kind == TransientError.__name__:
        return Stopped(STOPPED)
    return getattr(errors, cause.kind)(cause.message) if cause.kind else None
