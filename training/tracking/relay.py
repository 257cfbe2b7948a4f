"""A tracker's process: it reads messages until training closes the pipe, or dies."""

import logging
import signal
import sys
from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter

from ..disk.digests import text_digest
from ..system.locks import file_lock
from .clients import TRACKERS, Tracker
from .messages import Alert, Destination, EvaluationScores, Message, Point

log = logging.getLogger(__name__)


def relay(destination: Destination, lines: Iterable[bytes]) -> None:
    stem = f"{destination.service}-{destination.tracking.project}-{destination.run}"
    # The process of a run that was killed may still be storing its last points.
    with file_lock(destination.folder / f"{stem}.lock"):
        tracker = TRACKERS[destination.service](destination)
        try:
            _forward(lines, tracker, destination.folder / f"{stem}.alerts")
        finally:
            tracker.finish()


def _forward(lines: Iterable[bytes], tracker: Tracker, alerts_file: Path) -> None:
    """A resume or a rollback repeats steps, with the same values: each is shown only once."""
    adapter: TypeAdapter[Message] = TypeAdapter(Message)
    shown = tracker.last_step()
    raised = set(alerts_file.read_text().split()) if alerts_file.exists() else set()
    for line in lines:
        if not line.endswith(b"\n"):  # training was killed in the middle of it
            return
        message = adapter.validate_json(line)
        if isinstance(message, Point):
            if message.step > shown:
                tracker.log_point(message)
                shown = message.step
        elif isinstance(message, Alert | EvaluationScores):
            if (digest := text_digest(line, 16)) not in raised:
                if isinstance(message, Alert):
                    tracker.alert(message)
                else:  # W&B drops what is logged at a step that it already has
                    shown = max(shown, message.step) + 1
                    tracker.log_point(Point(step=shown, values=message.values))
                raised.add(digest)
                with alerts_file.open("a") as file:
                    print(digest, file=file)
        else:
            try:
                tracker.log_checkpoint(message)
            except Exception as error:  # most likely pruned while an earlier one was copied
                log.warning("Could not upload checkpoint %d: %s", message.step, error)


def main() -> None:
    # A scheduler sends these to every process, and training sends its last messages after them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    first = sys.stdin.buffer.readline()
    if not first.endswith(b"\n"):
        return
    destination = Destination.model_validate_json(first)
    try:
        relay(destination, sys.stdin.buffer)
    except Exception as error:
        log.warning("%s failed, and training continues without it: %s", destination.service, error)
        for _ in sys.stdin.buffer:  # so that training does not report the same failure again
            pass


if __name__ == "__main__":
    main()
