"""The store's copy in a bucket.

results/NAME.json lists an experiment's runs and results. Their files are under dvc/ by their MD5,
so that is also a DVC remote. `dvc push` is not used, since it would hold the workspace's lock for
a whole upload, and retry for minutes in an outage.
"""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

from ....training.disk.digests import file_digest
from ....training.disk.stored import StoredRecord
from ....training.network.bucket import Bucket
from ..resolved import RunRecord
from .dvc_repo import listings, object_path
from .store import StageResult, Store

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_TRANSFERS = 8


class Index(StoredRecord):
    """It names a result only once all of its files are in the bucket."""

    runs: dict[str, RunRecord] = {}  # by fingerprint
    results: dict[str, StageResult] = {}  # by key


class RemoteStore:
    def __init__(self, bucket: Bucket, name: str) -> None:
        self.bucket, self.objects = bucket, bucket / "dvc"
        self._index = f"results/{name}.json"

    def index(self) -> Index:
        where = f"{self.bucket.url}/{self._index}"
        try:
            return Index.parse(self.bucket.read(self._index) or b"{}", where)
        except ValueError:
            log.warning("Ignoring %s, which is unreadable.", where)
            return Index()

    def upload(self, store: Store, results: Iterable[StageResult]) -> None:
        """DVC takes a folder's listing as proof that its files are there, so those go first."""
        files, folders = {}, {}
        for result in results:
            files |= {result.files[name]: path for name, path in store.files(result).items()}
            folders |= listings(result.files)

        def send(digest: str) -> None:
            if self.objects.has(name := object_path(digest)):
                return
            if digest in files:
                self.objects.upload(files[digest], name)
            else:
                self.objects.write(name, folders[digest])

        in_parallel(send, files)
        in_parallel(send, folders)

    def announce(self, runs: Iterable[RunRecord], results: Iterable[StageResult] = ()) -> None:
        """Add to the index. Nothing is written if it has them, so a read-only key can call this."""
        known = self.index()
        index = Index(
            runs={run.fingerprint: run for run in runs} | known.runs,
            results=known.results | {result.key: result for result in results},
        )
        if index != known:
            self.bucket.write(self._index, index.model_dump_json(indent=2).encode())

    def fetch(self, wanted: Mapping[Path, str]) -> bool:
        return all(in_parallel(lambda path: self._download(wanted[path], path), wanted))

    def _download(self, md5: str, target: Path) -> bool:
        name, temporary = object_path(md5), target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            if not self.objects.has(name):
                return False
            self.objects.download(name, temporary)
            if file_digest(temporary, "md5") != md5:
                log.warning("Ignoring %s/%s, which is damaged.", self.objects.url, name)
                self.objects.delete(name)  # so that the next upload replaces it
                return False
            temporary.replace(target)
            return True
        finally:
            temporary.unlink(missing_ok=True)


def in_parallel(transfer: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPool(_TRANSFERS) as pool:  # its threads, unlike an executor's, never delay an exit
        return list(pool.imap_unordered(transfer, items))
