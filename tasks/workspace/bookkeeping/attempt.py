"""The stage that runs now or ran last. Its process leaves the cause of its exit here."""

from typing import Literal

from ....training.disk.stored import StoredRecord
from ....training.display.progress import ProgressSnapshot
from ....training.errors import (
    CapReached,
    DivergedError,
    FourneeError,
    GateError,
    KilledError,
    Paused,
    Stopped,
    TransientError,
    UserError,
)
from ....training.system.locks import is_locked
from ..layout import Layout

ExitStatus = Literal[
    "finished",
    "paused",
    "capped",
    "stopped",
    "killed",
    "transient",
    "refused",
    "gate",
    "diverged",
    "bug",
]
_ERRORS: dict[ExitStatus, type[FourneeError]] = {  # a subclass before its base
    "paused": Paused,
    "capped": CapReached,
    "stopped": Stopped,
    "killed": KilledError,
    "transient": TransientError,
    "refused": UserError,
    "gate": GateError,
    "diverged": DivergedError,
    "bug": FourneeError,
}


class Attempt(StoredRecord):
    stage: str
    progress: ProgressSnapshot | None = None
    ending: ExitStatus | None = None  # None while it runs, and for good if it was killed
    message: str = ""

    def ended_by(self, error: FourneeError) -> "Attempt":
        ending = next(ending for ending, kind in _ERRORS.items() if isinstance(error, kind))
        return self.model_copy(update={"ending": ending, "message": str(error)})

    def error(self) -> FourneeError | None:
        """What ended it early, given that it no longer runs."""
        if self.ending is None:
            return KilledError(
                f"The {self.stage} stage was killed. If nobody did that, memory may have run out."
            )
        return None if self.ending == "finished" else _ERRORS[self.ending](self.message)


def last_attempt(layout: Layout) -> Attempt | None:
    try:
        return Attempt.read(layout.attempt)
    except FileNotFoundError:
        return None


def is_running(layout: Layout) -> bool:
    return is_locked(layout.lock("stage"))
