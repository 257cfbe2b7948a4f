"""A run's history as it happens, one JSON line a record, for readers outside the process."""

import json
from contextlib import suppress
from pathlib import Path

from ..files import write_atomically
from ..records import Event, History, StepRecord, ValidationRecord

Entry = StepRecord | ValidationRecord | Event

_FILE = "history.jsonl"
_LISTS = {StepRecord: "steps", ValidationRecord: "validations", Event: "events"}


def restart_journal(run_folder: Path, history: History) -> None:
    """After a resume or a rollback, steps past the checkpoint did not happen."""
    entries = [*history.steps, *history.validations, *history.events]
    header = json.dumps({"format": history.format}) + "\n"
    with suppress(OSError):  # checkpoints hold the history too, so a full disk must not stop a run
        write_atomically(run_folder / _FILE, header + "".join(map(_line, entries)))


def append_to_journal(run_folder: Path, entry: Entry) -> None:
    with suppress(OSError), (run_folder / _FILE).open("a", encoding="utf-8") as file:
        file.write(_line(entry))


def read_journal(run_folder: Path) -> History:
    """Empty for a run that has not started."""
    history = History()
    path = run_folder / _FILE
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # a kill can cut the last line short
            fields = json.loads(line)
            for kind, name in _LISTS.items():
                if name in fields:
                    getattr(history, name).append(kind.model_validate(fields[name]))
    return history


def add_to_history(history: History, entry: Entry) -> None:
    getattr(history, _LISTS[type(entry)]).append(entry)


def _line(entry: Entry) -> str:
    return f'{{"{_LISTS[type(entry)]}":{entry.model_dump_json()}}}\n'
