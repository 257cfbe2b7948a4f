"""Logging to standard error, as plain sentences, and to a file."""

import logging
import sys
from pathlib import Path

from ..training.display.progress import ERASE_LINE
from ..training.display.terminal import printable

_PACKAGE = logging.getLogger("fournee")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "drawn", False):  # the terminal already shows it, as a live line
            return
        label = "" if record.levelno <= logging.INFO else f"{record.levelname.capitalize()}: "
        try:
            erase = ERASE_LINE if sys.stderr.isatty() else ""
            print(f"{erase}{label}{printable(self.format(record))}", file=sys.stderr, flush=True)
        except (OSError, ValueError):
            pass  # the terminal has gone, and training still has to save


class _File(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))  # it is read with `tail`

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):  # a full disk is for the stage to report
            super().handleError(record)


def log_to_console(level: int = logging.INFO) -> None:
    if not any(isinstance(handler, _Console) for handler in _PACKAGE.handlers):
        _PACKAGE.addHandler(_Console())
    _PACKAGE.setLevel(level)
    _PACKAGE.propagate = False


def log_to_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%FT%T"))
    _PACKAGE.addHandler(handler)
