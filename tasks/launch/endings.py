"""How each rank ended, and which of those endings is the cause of the others."""

from pathlib import Path
from typing import Self

from fournee.training.disk.stored import StoredRecord

from ...training import errors
from ...training.errors import FourneeError, KilledError, Paused, Stopped, TransientError

STOPPED = "Stopped by a signal. The same command goes on."
_FAULTS = (TransientError.__name__, KilledError.__name__)


class Ending(StoredRecord):
    """How a rank or a machine ended."""

    kind: str | None = None  # a class of training.errors; None for success
    message: str = ""
    second_hand: bool = False  # it only saw another one fail

    @classmethod
    def of(cls, error: FourneeError) -> Self:
        known = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return cls(kind=known.__name__, message=str(error))

    @classmethod
    def knock_on(cls, message: str) -> Self:
        return cls(kind=TransientError.__name__, message=message, second_hand=True)

    @property
    def weight(self) -> int:
        """A failure explains more than the stops and lost connections that follow from it."""
        order = (None, Stopped.__name__, Paused.__name__, "second hand", *_FAULTS)
        kind = "second hand" if self.second_hand else self.kind
        return order.index(kind) if kind in order else len(order)


def cause_of_end(folder: Path, signalled: bool = False) -> FourneeError | None:
    """The error that best explains the endings in `folder`; None if the ranks finished."""
    endings = [Ending.read(path) for path in sorted(folder.glob("[!.]*.json"))]
    silence = Ending.of(TransientError("The ranks ended without a word."))
    cause = max(endings, key=lambda ending: ending.weight, default=silence)
    if cause.kind is None and not (folder / "rank-0.json").exists():
        cause = silence
    if signalled and cause.kind in _FAULTS:
        return Stopped(STOPPED)
    return getattr(errors, cause.kind)(cause.message) if cause.kind else None
