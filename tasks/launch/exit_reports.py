"""The exit report of each rank, and the root cause among them."""

from pathlib import Path
from typing import Self

from ...training import errors
from ...training.disk.stored import StoredRecord
from ...training.errors import FourneeError, KilledError, Paused, Stopped, TransientError

STOPPED = "Stopped by a signal. Run the same command to resume."
_RETRYABLE = (TransientError.__name__, KilledError.__name__)


class ExitReport(StoredRecord):
    """How a rank or a node exited."""

    kind: str | None = None  # a class of training.errors; None for success
    message: str = ""
    is_secondary: bool = False  # a consequence of another rank's failure

    @classmethod
    def of(cls, error: FourneeError) -> Self:
        known = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return cls(kind=known.__name__, message=str(error))

    @classmethod
    def secondary(cls, message: str) -> Self:
        return cls(kind=TransientError.__name__, message=message, is_secondary=True)

    @property
    def priority(self) -> int:
        """A failure explains more than the stops and lost connections that follow from it."""
        order = (None, Stopped.__name__, Paused.__name__, "secondary", *_RETRYABLE)
        kind = "secondary" if self.is_secondary else self.kind
        return order.index(kind) if kind in order else len(order)


def root_cause(folder: Path, signalled: bool = False) -> FourneeError | None:
    """The error that best explains the reports in `folder`; None if the ranks finished."""
    reports = [ExitReport.read(path) for path in sorted(folder.glob("[!.]*.json"))]
    missing = ExitReport.of(TransientError("The workers exited without reporting a status."))
    cause = max(reports, key=lambda report: report.priority, default=missing)
    if cause.kind is None and not (folder / "rank-0.json").exists():
        cause = missing
    if signalled and cause.kind in _RETRYABLE:
        return Stopped(STOPPED)
    return getattr(errors, cause.kind)(cause.message) if cause.kind else None
