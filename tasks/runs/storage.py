"""Keeps an experiment's results in its `storage`. mirror.py does the same for checkpoints."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ...training.errors import TransientError, UserError
from ...training.network.bucket import STORAGE_ERRORS, Bucket
from ...training.system.locks import try_file_lock
from ..workspace.identity.resolution import Resolution
from ..workspace.layout import Layout
from ..workspace.migrations.unrecorded_runs import adopt_bucket_run
from ..workspace.resolved import last_resolved
from ..workspace.results.dvc_repo import register_remote
from ..workspace.results.outputs import Outputs
from ..workspace.results.remote import RemoteStore
from ..workspace.results.runs import add_run, stored_runs
from ..workspace.results.store import StageResult, Store, train_key
from ..workspace.table import STAGES
from .mirror import mirror_of, reference_mirror_of, warn_or_stop

log = logging.getLogger(__name__)


def has_trained(layout: Layout) -> bool:
    """Whether this machine holds training that was paid for."""
    return layout.model.exists() or any(layout.checkpoints.glob("*/step-*"))


def pull_index(layout: Layout, storage: str) -> None:
    """Learn which runs and results the bucket has. Their files are fetched when they are needed."""
    remote, store = RemoteStore(Bucket.at(storage), layout.name), Store(layout)
    register_remote(layout.root, remote.objects.url)
    remote.bucket.probe()
    index = remote.index()
    for result in index.results.values():
        store.add(result)
    for run in index.runs.values():
        add_run(layout, run)


def find_legacy_run(layout: Layout, resolution: Resolution) -> bool:
    bucket = Bucket.at(str(resolution.settings.storage))
    return adopt_bucket_run(layout, resolution, bucket)


def check_access(layout: Layout, resolution: Resolution) -> None:
    """A read-only key is enough only for a run that is finished."""
    if not Store(layout).find(train_key(resolution.run.fingerprint)):
        (Bucket.at(str(resolution.settings.storage)) / "dvc").check_access()


def fetch_files(layout: Layout, storage: str, stage: str, wanted: Mapping[Path, str]) -> bool:
    """In an outage, only a model is waited for on a machine that has trained."""
    remote, outcome = RemoteStore(Bucket.at(storage), layout.name), []
    log.info("Fetching the outputs of %s from %s.", stage, storage)
    try:
        remote.bucket.probe()
        remote.bucket.run_while_up(lambda: outcome.append(remote.fetch(wanted)))
    except TransientError as error:
        warn_or_stop(error, stage != "train" and has_trained(layout))
    return any(outcome)


def is_writable(storage: str) -> bool:
    with suppress(*STORAGE_ERRORS):
        bucket = Bucket.at(storage)
        bucket.probe()
        bucket.check_access()
        return True
    return False


def try_upload(layout: Layout, storage: str) -> None:
    """`upload`, in the middle of a run. A failure only warns, as the run's end uploads again."""
    try:
        upload(layout, storage)
    except STORAGE_ERRORS as error:
        log.warning("%s The run continues, and uploads the rest before it ends.", error)


def upload(layout: Layout, storage: str) -> None:
    """Upload the finished stages and any checkpoint that the mirror missed, or raise."""
    remote = RemoteStore(Bucket.at(storage), layout.name)

    def transfers() -> None:
        _upload_checkpoints(layout, remote.bucket)
        if (resolved := last_resolved(layout)) and resolved.identities:
            reference_mirror_of(layout, remote.bucket).push()
            results = _current_results(layout)
            remote.upload(Store(layout), results)
            remote.announce([run.record for run in stored_runs(layout)], results)

    try:
        register_remote(layout.root, remote.objects.url)
        remote.bucket.probe()
        remote.bucket.run_while_up(transfers)
    except (OSError, ValueError) as error:
        raise UserError(
            f"The files of {layout.name} cannot be read for the upload: {error}."
        ) from error


def _current_results(layout: Layout) -> list[StageResult]:
    outputs, results = Outputs(layout), []
    for stage in (stage for stage in STAGES if STAGES[stage].is_stored):
        if (manifest := outputs.manifest(stage)) and manifest.key:
            outputs.adopt(stage)
            if result := outputs.store.retrieve(manifest.key):
                results.append(result)
            elif stage == "train" and layout.model.exists():
                name = layout.name
                raise UserError(f"The model of {name} is damaged. `fournee run {name}` fixes it.")
    return results


def _upload_checkpoints(layout: Layout, bucket: Bucket) -> None:
    for run_folder in layout.checkpoints.glob("[!.]*/"):
        with try_file_lock(run_folder / ".lock") as is_free:
            if is_free:  # otherwise the run that holds it mirrors it
                mirror_of(run_folder, bucket).push()
