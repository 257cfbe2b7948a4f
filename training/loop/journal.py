"""A run's history as it happens, one JSON line a record, for readers outside the process."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..disk.files import write_atomically
from ..records import Event, History, StepRecord, ValidationRecord

Entry = StepRecord | ValidationRecord | Event

_FILE = "history.jsonl"
_LISTS = {StepRecord: "steps", ValidationRecord: "validations", Event: "events"}


def restart_journal(run_folder: Path, history: History, seconds: float = 0.0) -> None:
    """After a resume or a rollback, steps past the checkpoint did not happen."""
    entries = [*history.steps, *history.validations, *history.events]
    header = json.dumps({"format": history.format, "seconds": seconds}) + "\n"
    with suppress(OSError):  # checkpoints hold the history too, so a full disk must not stop a run
        write_atomically(run_folder / _FILE, header + "".join(map(_line, entries)))


def append_to_journal(run_folder: Path, entry: Entry, seconds: float = 0.0) -> None:
    with suppress(OSError), (run_folder / _FILE).open("a", encoding="utf-8") as file:
        file.write(_line(entry, seconds))


def read_journal(run_folder: Path) -> History:
    """Empty for a run that has not started."""
    history = History()
    for fields in _lines(run_folder):
        with suppress(ValueError):
            for kind, name in _LISTS.items():
                if name in fields:
                    getattr(history, name).append(kind.model_validate(fields[name]))
    return history


def seconds_spent(run_folder: Path) -> float:
    """By the run so far, with the steps that a kill undid: those were paid for too."""
    return max((fields.get("seconds", 0.0) for fields in _lines(run_folder)), default=0.0)


def add_to_history(history: History, entry: Entry) -> None:
    getattr(history, _LISTS[type(entry)]).append(entry)


def _line(entry: Entry, seconds: float = 0.0) -> str:
    spent = f',"seconds":{seconds:.3f}' if seconds else ""
    return f'{{"{_LISTS[type(entry)]}":{entry.model_dump_json()}{spent}}}\n'


def _lines(run_folder: Path) -> Iterator[dict[str, Any]]:
    path = run_folder / _FILE
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # a kill can cut the last line short
            if isinstance(fields := json.loads(line), dict):
                yield fields
