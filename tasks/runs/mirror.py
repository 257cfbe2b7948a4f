"""Ties a run's checkpoints to the experiment's `storage`."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ...training.bucket import STORAGE_ERRORS, Bucket
from ...training.callbacks import Callback
from ...training.checkpoints.mirror import Mirror, Uploader
from ..workspace.job import Job

log = logging.getLogger(__name__)


def mirror_of(run_folder: Path, storage: Bucket) -> Mirror:
    """The bucket holds `checkpoints/NAME/FINGERPRINT`, as the workspace does."""
    return Mirror(run_folder, storage / "checkpoints" / run_folder.parent.name / run_folder.name)


@contextmanager
def mirrored(job: Job, run_folder: Path) -> Iterator[list[Callback]]:
    """Fetch what the mirror has, and yield the callback that uploads. Hold the run's lock."""
    if job.settings.storage is None:
        yield []
        return
    mirror = mirror_of(run_folder, Bucket.at(job.settings.storage))
    try:
        mirror.pull()
    except STORAGE_ERRORS as error:
        log.warning("%s Going on from what this machine has.", error)
    with closing(Uploader(mirror)) as uploader:
        yield [uploader]
