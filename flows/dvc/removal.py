"""Removing an experiment: its files, its record, and what DVC's cache holds for it alone."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fournee.training.system.locks import file_lock, is_locked

from ...tasks.config.ancestry import link_parents
from ...tasks.config.launched import editing_launched
from ...tasks.config.params import Params, check_name
from ...tasks.workspace.attempt import is_running
from ...tasks.workspace.layout import Layout
from ...tasks.workspace.outputs import Outputs
from ...tasks.workspace.sharing import STORE, sweep_store
from ...training.errors import UserError
from .repro import open_repo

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
    owned = (layout.outputs, layout.checkpoints, layout.prepared, layout.state)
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
    with file_lock(layout.lock("run")), open_repo(root) as repo, repo.lock:
        cache, store = Path(repo.cache.local_cache_dir), root / STORE
        Outputs(layout).make_safe_for_dvc()
        before = _bytes_under([*removal.folders, cache, store])
        for link in removal.links:
            log.warning("%s was a link. The files in %s are kept.", link, link.resolve())
            link.unlink()
        for folder in removal.folders:
            shutil.rmtree(folder)
        _forget_in_dvc(root / "dvc.lock", cache, layout.name)
        sweep_store(root)
        with editing_launched(root) as launched:
            launched.launched.pop(layout.name, None)
            link_parents(root, launched)
        return before - _bytes_under([cache, store])


def _needs(params: Params, other: str, name: str) -> bool:
    """Whether `other` could no longer be built, or would have to build `name` again."""
    with suppress(UserError):
        if params.parent_of(other) == name:
            return True
        if name in params.launched:
            without = {key: recipe for key, recipe in params.launched.items() if key != name}
            try:
                Params(params.presets, params.experiments, without).tree(other)
            except UserError:
                return True
    return False


def _forget_in_dvc(lockfile: Path, cache: Path, name: str) -> None:
    """`dvc gc` cannot do this: it would drop the earlier results of the other experiments too."""
    from dvc.utils.serialize import dump_yaml

    def is_ours(stage: dict[str, Any]) -> bool:
        return str(stage.get("cmd")).endswith(f" '{name}'")

    lock = _load(lockfile)
    locked: dict[str, Any] = lock.get("stages") or {}
    runs = {path: _load(path) for path in cache.glob("runs/*/*/*")}
    stages = [*locked.values(), *runs.values()]
    kept = set(_objects(cache, (stage for stage in stages if not is_ours(stage))))
    ours = set(_objects(cache, filter(is_ours, stages)))
    lock["stages"] = {key: stage for key, stage in locked.items() if not key.endswith(f"@{name}")}
    if lock["stages"] != locked:
        dump_yaml(str(lockfile), lock)
    for path in filter(lambda path: is_ours(runs[path]), runs):
        shutil.rmtree(path.parent, ignore_errors=True)  # DVC fails on an empty folder here
    for path in ours - kept:
        path.unlink(missing_ok=True)


def _load(path: Path) -> dict[str, Any]:
    from dvc.utils.serialize import ParseError, load_yaml

    try:
        return load_yaml(str(path))
    except (FileNotFoundError, ParseError):
        return {}


def _objects(cache: Path, stages: Iterable[dict[str, Any]]) -> Iterator[Path]:
    digests = [out["md5"] for stage in stages for out in stage.get("outs", []) if "md5" in out]
    while digests:
        digest = digests.pop()
        path = cache / "files" / "md5" / digest[:2] / digest[2:]
        if digest.endswith(".dir") and path.exists():
            digests += [entry["md5"] for entry in json.loads(path.read_bytes())]
        yield path


def _bytes_under(folders: Iterable[Path]) -> int:
    """A file with several hard links counts once."""
    files = [path.lstat() for folder in folders for path in folder.rglob("*") if path.is_file()]
    return sum({(file.st_dev, file.st_ino): file.st_size for file in files}.values())
