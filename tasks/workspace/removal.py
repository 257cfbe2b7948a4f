"""Removing an experiment from the workspace or from its bucket, but not what others share.

`dvc gc` cannot do this. It would drop the other experiments' earlier results too, and in the bucket
the models of every other machine.
"""

import logging
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...training.errors import UserError
from ...training.network.bucket import Bucket
from ...training.system.locks import file_lock, is_locked
from ..config.ancestry import link_parents
from ..config.launched import editing_launched
from ..config.params import Params, check_name
from .bookkeeping.attempt import is_running
from .layout import Layout, experiments_in
from .migrations.legacy_results import cache_reader, run_cache_entries
from .migrations.unrecorded_runs import legacy_keys_by_experiment, unreadable
from .results import dvc_repo
from .results.outputs import Outputs
from .results.prepared_data import delete_unused_data
from .results.remote import Index, in_parallel
from .results.store import MANIFEST, results_in

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Removal:
    layout: Layout
    folders: list[Path]
    links: list[Path]
    """Those of its folders that the user has linked elsewhere. What they lead to is kept."""
    stays_in_params: bool
    storage: str | None
    """The bucket to delete it from as well."""

    @property
    def size(self) -> int:
        """The bytes in its folders. Other experiments may share some; the cache may hold more."""
        return _bytes_under(self.folders)


def plan_removal(root: Path, name: str, from_storage: bool = False) -> Removal:
    check_name(name)
    layout, params = Layout(root, name), Params.read(root)
    owned = (layout.outputs, layout.checkpoints, layout.prepared, layout.state, layout.runs)
    folders = [folder for folder in owned if folder.exists() and not folder.is_symlink()]
    links = [folder for folder in owned if folder.is_symlink()]
    if not (folders or links):
        params.require(name)
    if is_running(layout) or is_locked(layout.lock("run")):
        raise UserError(f"{name} is running. Stop it first.")
    if needing := [
        other for other in params.names if other != name and _needs(params, other, name)
    ]:
        raise UserError(f"{name} is needed by {', '.join(needing)}. Remove or change that first.")
    storage = params.load(name).storage if from_storage else None
    if from_storage and not storage:
        raise UserError(f"{name} has no `storage`. Set it in params.yaml, or leave out --storage.")
    return Removal(layout, folders, links, name in params.experiments, storage)


def remove(removal: Removal) -> int:
    """Returns the bytes freed."""
    layout, root = removal.layout, removal.layout.root
    cache = dvc_repo.cache_folder(root)
    with file_lock(layout.lock("run")):
        Outputs(layout).secure()
        before, needed = _bytes_under([*removal.folders, cache, layout.store]), _objects(layout)
        for link in removal.links:
            log.warning("%s was a link. The files in %s are kept.", link, link.resolve())
            link.unlink()
        for folder in removal.folders:
            shutil.rmtree(folder)
        delete_unused_data(layout)
        dvc_repo.forget(layout)
        for path, _ in list(run_cache_entries(root, layout.name)):
            shutil.rmtree(path.parent, ignore_errors=True)  # DVC fails on an empty folder here
        for unused in needed - _objects(layout):
            (cache / unused).unlink(missing_ok=True)
        with editing_launched(root) as launched:
            launched.launched.pop(layout.name, None)
            link_parents(root, launched)
        return before - _bytes_under([cache, layout.store])


def remove_from_storage(name: str, storage: str) -> int:
    """Returns the bytes freed. If it is cut short, a second call deletes the rest."""
    bucket = Bucket.at(storage)
    bucket.probe()
    sizes = bucket.sizes()
    needs = legacy_keys_by_experiment(bucket, set(sizes))
    for key in (key for key in sizes if key.startswith("results/") and key.endswith(".json")):
        try:
            results = Index.parse(bucket.read(key) or b"", f"{bucket.url}/{key}").results.values()
        except ValueError:
            raise unreadable(bucket, key) from None
        files = (f"dvc/{path}" for result in results for path in dvc_repo.objects(result.files))
        needs[Path(key).stem] |= {key, *files}
    unshared = needs.pop(name, set()).difference(*needs.values())
    checkpoints = {key for key in sizes if key.startswith(f"checkpoints/{name}/")}
    unneeded = (unshared | checkpoints) & sizes.keys()
    for phase in sorted(set(map(_deletion_phase, unneeded))):
        in_parallel(bucket.delete, [key for key in unneeded if _deletion_phase(key) == phase])
    return sum(sizes[key] for key in unneeded)


def _deletion_phase(key: str) -> int:
    """A checkpoint's manifest goes before its files. What lists DVC's files goes after them."""
    if key.startswith("checkpoints/"):
        return 0 if key.endswith("/checkpoint.json") else 1
    if key.startswith("dvc/files/"):
        return 2 if key.endswith(".dir") else 1
    return 3


def _needs(params: Params, other: str, name: str) -> bool:
    """Whether `other` could no longer be built, or would have to build `name` again."""
    with suppress(UserError):
        if params.parent_of(other) == name:
            return True
        if name in params.launched:
            without = {key: recipe for key, recipe in params.launched.items() if key != name}
            try:
                replace(params, launched=without).tree(other)
            except UserError:
                return True
    return False


def _objects(layout: Layout) -> set[str]:
    """What any experiment of the workspace needs in DVC's cache."""
    root, read = layout.root, cache_reader(layout.root)
    results = [
        *results_in(layout.store.glob(f"data/*/{MANIFEST}")),
        *results_in(layout.store.glob(f"runs/*/*/*/{MANIFEST}")),
        *(result for other in experiments_in(root) for result in Outputs(other).manifests()),
    ]
    return set[str]().union(
        *(dvc_repo.objects(result.files) for result in results),
        *(entry.objects(read) for _, entry in run_cache_entries(root)),
    )


def _bytes_under(folders: Iterable[Path]) -> int:
    """A file with several hard links counts once."""
    files = [path.lstat() for folder in folders for path in folder.rglob("*") if path.is_file()]
    return sum({(file.st_dev, file.st_ino): file.st_size for file in files}.values())
