"""The training side of the pipe to a dashboard's process.

A dashboard's client runs in a process of its own, so that its imports, its memory, its network
calls and its crashes never touch training.
"""

import logging
import queue
import subprocess
import sys
import threading

from ..disk.stored import Record
from .messages import Destination

log = logging.getLogger(__name__)

_MAX_QUEUED = 100_000  # messages; a dashboard that hangs must not fill the memory
_CLOSE_TIMEOUT_SECONDS = 60.0


class Channel:
    def __init__(self, destination: Destination) -> None:
        self._service = destination.service
        self._messages: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            # -P keeps the workspace off the path, where a wandb folder would hide the package.
            [sys.executable, "-P", "-m", f"{__package__}.relay"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # or Ctrl-C would end it while it is still importing
        )
        self._writer = threading.Thread(target=self._write, name=self._service, daemon=True)
        self._writer.start()
        self.send(destination)

    def send(self, message: Record) -> None:
        """Returns at once, from any thread."""
        if self._writer.is_alive() and self._messages.qsize() < _MAX_QUEUED:
            self._messages.put(message)

    def close(self) -> None:
        """Flush all queued messages, with a timeout."""
        self._messages.put(None)
        try:
            self._process.wait(_CLOSE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            log.warning("%s did not finish in time, so its last points may be lost.", self._service)
            self._process.kill()
            self._process.wait()

    def _write(self) -> None:
        assert self._process.stdin is not None
        try:
            with self._process.stdin as pipe:
                while (message := self._messages.get()) is not None:
                    pipe.write(message.model_dump_json().encode() + b"\n")
                    pipe.flush()
        except OSError:
            log.warning("%s has stopped. Training continues without it.", self._service)
