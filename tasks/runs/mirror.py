"""Ties a run's checkpoints to the experiment's `storage`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...training.bucket import STORAGE_ERRORS, Bucket
from ...training.callbacks import Callback
from ...training.checkpoints.mirror import Mirror, Uploader
from ..stopping import deferring_stop
from ..workspace.job import Job

log = logging.getLogger(__name__)


def mirror_of(run_folder: Path, storage: Bucket) -> Mirror:
    """The bucket holds `checkpoints/NAME/FINGERPRINT`, as the workspace does."""
    return Mirror(run_folder, storage / "checkpoints" / run_folder.parent.name / run_folder.name)


def restore(run_folder: Path, storage: str) -> None:
    """Fetch the run's checkpoints, or raise if training would then repeat what is in the bucket."""
    mirror = mirror_of(run_folder, Bucket.at(storage))
    try:
        mirror.pull()
    except STORAGE_ERRORS as error:
        go_on_or_stop(error, mirror.can_go_on)


def go_on_or_stop(error: Exception, has_work_here: bool) -> None:
    if not has_work_here:
        raise type(error)(
            f"{error} The bucket may hold training that is paid for, so the run does not start "
            "over. To train without it, add --set storage=null."
        ) from error
    log.warning("%s Going on from what this machine has.", error)


@contextmanager
def mirrored(job: Job, run_folder: Path) -> Iterator[list[Callback]]:
    """Fetch what the mirror has, and yield the callback that uploads. Hold the run's lock."""
    storage = job.settings.storage
    if storage is None:
        yield []
        return
    if not job.settings.hardware.slurm:  # there the login node has, as it has a network
        restore(run_folder, storage)
    uploader = Uploader(mirror_of(run_folder, Bucket.at(storage)))
    try:
        yield [uploader]
    finally:
        with deferring_stop():  # a stop often comes twice, and the machine may be about to go
            uploader.close()
