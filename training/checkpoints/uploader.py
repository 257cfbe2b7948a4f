"""Keeps a run's mirrors current in the background, so that training never waits for S3."""

import logging
import threading
from pathlib import Path

from ..callbacks import Callback
from ..network.bucket import STORAGE_ERRORS
from ..system.locks import file_lock
from .mirror import Mirror
from .reference_mirror import ReferenceMirror

log = logging.getLogger(__name__)

LAST_UPLOAD = ".last-upload"  # a lock, held while a run that has ended waits for its mirror
RETRY_SECONDS = 5.0
REFERENCE_SECONDS = 60.0  # the most of a reference pass that is lost with its machine


class Uploader(Callback):
    """A failure is logged once and tried again."""

    def __init__(self, mirror: Mirror, references: ReferenceMirror | None = None) -> None:
        self._mirror, self._references = mirror, references
        self._wake = threading.Event()
        self._wake.set()
        self._closing = False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="mirror", daemon=True)
        self._thread.start()

    def on_checkpoint(self, step: int, folder: Path) -> None:
        self._wake.set()

    def close(self) -> None:
        """Finish uploading, for as long as the server answers."""
        self._closing = True
        self._wake.set()
        try:
            with file_lock(self._mirror.folder / LAST_UPLOAD):
                self._mirror.bucket.run_while_up(self._thread.join)
        except (*STORAGE_ERRORS, OSError) as error:
            self._failure = error
        if self._failure:
            log.warning("The mirror is behind. `fournee run` uploads the rest before it ends.")

    def _run(self) -> None:
        while True:
            if woken := self._wake.wait(RETRY_SECONDS if self._failure else REFERENCE_SECONDS):
                self._wake.clear()
            last = woken and self._closing
            self._push(checkpoints=woken or bool(self._failure))
            if last:
                return

    def _push(self, checkpoints: bool) -> None:
        try:
            if self._references:
                self._references.push()
            if checkpoints:
                self._mirror.push()
        except (*STORAGE_ERRORS, OSError) as error:
            if not self._failure:
                log.warning("%s Training continues, and the mirror will catch up.", error)
            self._failure = error
        else:
            if self._failure:
                log.info("The mirror at %s has caught up.", self._mirror.bucket.url)
            self._failure = None
