"""Ties a run's checkpoints and reference scores to the experiment's `storage`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...training.callbacks import Callback
from ...training.checkpoints.mirror import Mirror
from ...training.checkpoints.reference_mirror import ReferenceMirror
from ...training.checkpoints.uploader import Uploader
from ...training.errors import TransientError
from ...training.network.bucket import Bucket
from ..stopping import deferring_stop
from ..workspace.job import Job
from ..workspace.layout import Layout
from ..workspace.resolved import current_run, references_folder
from ..workspace.results.remote import RemoteStore

log = logging.getLogger(__name__)


def mirror_of(run_folder: Path, storage: Bucket) -> Mirror:
    """The bucket holds `checkpoints/NAME/FINGERPRINT`, as the workspace does."""
    return Mirror(run_folder, storage / "checkpoints" / run_folder.parent.name / run_folder.name)


def reference_mirror_of(layout: Layout, storage: Bucket) -> ReferenceMirror:
    folder = references_folder(layout)
    return ReferenceMirror(folder, storage / "references" / folder.name)


def restore(run_folder: Path, storage: str, layout: Layout | None = None) -> None:
    """Fetch the run's checkpoints, or raise if training would then repeat what is in the bucket.

    It also raises if the bucket would refuse the checkpoints to come.
    Given its experiment's `layout`, it fetches the reference scores too, and records the run in
    the bucket, so that any machine will know whose checkpoints these are.
    """
    bucket = Bucket.at(storage)
    mirror = mirror_of(run_folder, bucket)
    try:
        mirror.pull()
        if layout:
            bucket.run_while_up(reference_mirror_of(layout, bucket).pull)
        mirror.bucket.check_access()
        if layout and (run := current_run(layout)).data:
            RemoteStore(bucket, layout.name).announce([run])
    except TransientError as error:
        warn_or_stop(error, mirror.can_resume)


def warn_or_stop(error: TransientError, has_work_here: bool) -> None:
    if not has_work_here:
        raise TransientError(
            f"{error} The bucket may hold training that is paid for, so the run does not start "
            "over. To train without it, add --set storage=null."
        ) from error
    log.warning("%s Continuing with what this machine has.", error)


@contextmanager
def mirrored(job: Job, run_folder: Path) -> Iterator[list[Callback]]:
    """Fetch what the mirror has, and yield the callback that uploads. Hold the run's lock."""
    storage = job.settings.storage
    if storage is None:
        yield []
        return
    if not job.settings.hardware.slurm:  # there the login node has, as it has a network
        restore(run_folder, storage, job.layout)
    bucket = Bucket.at(storage)
    uploader = Uploader(mirror_of(run_folder, bucket), reference_mirror_of(job.layout, bucket))
    try:
        yield [uploader]
    finally:
        with deferring_stop():  # a stop often comes twice, and the machine may be about to go
            uploader.close()
