"""The ways in which work ends early. Each message says what is wrong, where, and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches


class FourneeError(Exception):
    """An expected failure, shown as one message with no traceback."""


class UserError(FourneeError):
    """Settings or data that cannot work. Trying again would not help."""


class TransientError(FourneeError):
    """A fault of the network or the machine. Trying again may help."""


class GateError(FourneeError):
    """The model missed a threshold, so it must not be published."""


class DivergedError(FourneeError):
    """Training went wrong more often than self-repair may mend."""


class Stopped(FourneeError):
    """A signal or the spending cap ended the work. The same command goes on from the save."""


class CapReached(Stopped):
    """The run has cost as much as `cost.cap` allows. Only a higher cap lets it go on."""


class Paused(Stopped):
    """Training reached the end of its window. The next run goes on from the save."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append that offers the closest choice, or "" when none is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""
