"""The expected errors. Each message says what is wrong, where, and what to do.

Each has an exit code, from which a scheduler can tell whether the command is retryable.
"""

from collections.abc import Iterable
from difflib import get_close_matches


class FourneeError(Exception):
    """An expected failure, shown as one message with no traceback."""

    exit_code = 1


class UserError(FourneeError):
    """Settings or data that cannot work. Not retryable."""


class TransientError(FourneeError):
    """A fault of the network or the machine. Retryable."""

    exit_code = 75  # EX_TEMPFAIL


class KilledError(TransientError):
    """A stage was killed, or stalled. If every retry ends so, another machine would not help."""

    exit_code = 6


class NotStoredError(FourneeError):
    """`storage` lacks work that this machine has. It takes priority over other errors."""

    exit_code = 74  # EX_IOERR


class GateError(FourneeError):
    """The model missed a threshold, so it must not be published."""

    exit_code = 3


class DivergedError(FourneeError):
    """Training diverged more often than automatic recovery allows."""

    exit_code = 4


class Stopped(FourneeError):
    """A signal or the spending cap ended the work. The same command resumes it."""

    exit_code = 130  # what a shell reports after Ctrl-C


class CapReached(Stopped):
    """The run has cost as much as `cost.cap` allows. Only a higher cap lets it resume."""

    exit_code = 5


class Paused(Stopped):
    """Training reached the end of its window. The next run resumes it."""

    exit_code = 0


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append that offers the closest choice, or "" when none is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""
