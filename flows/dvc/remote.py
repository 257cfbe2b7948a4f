"""Keeps an experiment's data and outputs in `storage`, as a DVC remote.

The files are moved here, not by `dvc push`, which would hold the workspace's lock for a whole
upload and retry for minutes in an outage. The layout is DVC's, so its own commands work on it.
"""

import json
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, ValidationError

from fournee.training.disk.digests import file_digest
from fournee.training.disk.stored import StoredRecord
from fournee.training.network.bucket import STORAGE_ERRORS, Bucket
from fournee.training.system.locks import try_file_lock

from ...tasks.runs.mirror import go_on_or_stop, mirror_of, reference_mirror_of
from ...tasks.workspace.layout import Layout
from ...tasks.workspace.lockfile import lock_text, part_for
from ...tasks.workspace.outputs import Outputs
from ...training.errors import TransientError, UserError

log = logging.getLogger(__name__)

REMOTE = "storage"
TRANSFERS = 8
CacheFile = Annotated[str, Field(pattern=r"^(files/md5|runs)(/\w+)+(\.dir)?$")]


class Inventory(StoredRecord):
    """The cache files of each of an experiment's finished stages, its run-cache entry last.

    A new machine has no dvc.lock to tell it which of the remote's files it needs.
    """

    stages: dict[str, list[CacheFile]] = {}


def pull(root: Path, name: str, storage: str | None) -> None:
    """Fill DVC's cache with what is done. An outage stops a machine that has trained nothing.

    So does a bucket that refuses writes, unless it has the model: a read-only key can fetch that.
    """
    if storage is None:
        return
    bucket, layout = Bucket.at(storage), Layout(root, name)
    cache = _register(root, f"{bucket.url}/dvc")

    def downloads() -> None:
        stored = _inventory(bucket, name).stages
        if "train" not in stored:
            (bucket / "dvc").check_access()
        for stage, files in stored.items():
            missing = [file for file in files if not (cache / file).exists()]
            if missing:
                log.info("Fetching the outputs of %s from %s.", stage, storage)
                _each(lambda file: _fetch(bucket / "dvc", file, cache), missing)

    try:
        bucket.probe()
        bucket.run_while_up(downloads)
    except TransientError as error:
        go_on_or_stop(error, has_trained(layout))
    Outputs(layout).forget_models_without_weights()


def has_trained(layout: Layout) -> bool:
    """Whether this machine holds training that was paid for."""
    return layout.model.exists() or any(layout.checkpoints.glob("*/step-*"))


def is_writable(storage: str) -> bool:
    with suppress(*STORAGE_ERRORS):
        bucket = Bucket.at(storage)
        bucket.probe()
        bucket.check_access()
        return True
    return False


def push(root: Path, name: str, storage: str | None) -> None:
    """`store`, in the middle of a run. A failure only warns, as the run's end stores again."""
    try:
        if storage:
            store(root, name, storage)
    except STORAGE_ERRORS as error:
        log.warning("%s The run goes on, and uploads the rest before it ends.", error)


def store(root: Path, name: str, storage: str) -> None:
    """Upload the finished stages and any checkpoint that the mirror missed, or raise."""
    bucket, layout = Bucket.at(storage), Layout(root, name)

    def uploads() -> None:
        _push_checkpoints(bucket, layout)
        cache = _register(root, f"{bucket.url}/dvc")
        _push_stages(bucket, name, _finished_stages(layout, cache), cache)

    try:
        bucket.probe()
        bucket.run_while_up(uploads)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"The files of {name} cannot be read for the upload: {error}.") from error


def _register(root: Path, url: str) -> Path:
    """Name the remote in .dvc/config, for DVC's own commands. Returns DVC's cache folder."""
    from dvc.config import Config

    config: Any = Config(str(root / ".dvc"))
    # A clone gets the first from git. The second follows the experiment that runs here.
    is_tracked = REMOTE in config.read("repo")["remote"]
    if not is_tracked or config["remote"][REMOTE].get("url") != url:
        has_default = config["core"].get("remote", REMOTE) != REMOTE
        for level in ("local",) if is_tracked else ("repo", "local"):
            with config.edit(level) as edited:
                sections: Any = edited
                sections["remote"].setdefault(REMOTE, {})["url"] = url
                if not has_default:
                    sections["core"]["remote"] = REMOTE
    return Path(config["cache"].get("dir") or root / ".dvc" / "cache")


def _inventory(bucket: Bucket, name: str) -> Inventory:
    with suppress(ValidationError):
        found = Inventory.model_validate_json(bucket.read(f"experiments/{name}.json") or b"{}")
        if found.format <= Inventory().format:
            return found
    log.warning("Passing over %s/experiments/%s.json, which is unreadable.", bucket.url, name)
    return Inventory()


def _fetch(remote: Bucket, file: str, cache: Path) -> None:
    """A file that is gone or damaged is left out, so DVC runs its stage again."""
    target = cache / file
    draft = cache / f".fetching-{os.getpid()}-{target.name}"
    try:
        if not remote.has(file):
            return
        remote.download(file, draft)
        named = target.parent.name + target.stem
        if file.startswith("files/") and file_digest(draft, "md5") != named:
            log.warning("Passing over %s/%s, which is damaged.", remote.url, file)
            remote.delete(file)
            return
        draft.chmod(0o444)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _finished_stages(layout: Layout, cache: Path) -> dict[str, list[str]]:
    root, name = layout.root, layout.name
    stages = (yaml.safe_load(part_for(name, lock_text(root))) or {}).get("stages") or {}
    ours = {key: stage for key, stage in stages.items() if key.partition("@")[2] == name}
    entries = (path for path in cache.glob("runs/*/*/*") if not path.suffix)
    # Parsing those of every experiment would take seconds in a large workspace.
    runs = {path: _read_yaml(path) for path in entries if name.encode() in path.read_bytes()}
    finished = {}
    for key, stage in ours.items():
        objects = [file for out in stage.get("outs", []) for file in cache_files(out["md5"], cache)]
        made = [path for path, run in runs.items() if _signature(run) == _signature(stage)]
        if stage.get("outs") and all((cache / file).exists() for file in objects):
            entry = [path.relative_to(cache).as_posix() for path in made[:1]]
            finished[key.partition("@")[0]] = [*objects, *entry]
    if f"train@{name}" in ours and "train" not in finished and layout.model.exists():
        raise UserError(f"DVC's cache has lost the model of {name}. `fournee run {name}` mends it.")
    return finished


def _read_yaml(path: Path) -> dict[str, Any]:
    return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}


def _signature(stage: dict[str, Any]) -> tuple[Any, ...]:
    files = (*stage.get("deps", []), *stage.get("outs", []))
    return stage.get("cmd"), stage.get("params"), {file["path"]: file.get("md5") for file in files}


def cache_files(digest: str, cache: Path) -> list[str]:
    """The cache files of one output. A folder is a listing, and a file for each of its own."""
    file = f"files/md5/{digest[:2]}/{digest[2:]}"
    if not digest.endswith(".dir") or not (cache / file).exists():
        return [file]
    listed = json.loads((cache / file).read_bytes())
    return [*(part for entry in listed for part in cache_files(entry["md5"], cache)), file]


def _push_stages(bucket: Bucket, name: str, stages: dict[str, list[str]], cache: Path) -> None:
    remote = bucket / "dvc"

    def send(file: str) -> None:
        if not remote.has(file):
            remote.upload(cache / file, file)

    _each(send, (file for files in stages.values() for file in files))
    known = _inventory(bucket, name).stages
    if known | stages != known:
        content = Inventory(stages=known | stages).model_dump_json(indent=2)
        bucket.write(f"experiments/{name}.json", content.encode())


def _push_checkpoints(bucket: Bucket, layout: Layout) -> None:
    if layout.identity("train").exists():
        reference_mirror_of(layout, bucket).push()
    for run_folder in layout.checkpoints.glob("[!.]*/"):
        with try_file_lock(run_folder / ".lock") as free:
            if free:  # otherwise the run that holds it mirrors it
                mirror_of(run_folder, bucket).push()


def _each(transfer: Callable[[str], None], files: Iterable[str]) -> None:
    """DVC takes a folder's listing as proof that its files are there, so listings go after them."""
    unique = set(files)
    plain = {file for file in unique if file.startswith("files/") and not file.endswith(".dir")}
    with ThreadPool(TRANSFERS) as pool:  # its threads, unlike an executor's, never hold up an exit
        for batch in (plain, unique - plain):
            list(pool.imap_unordered(transfer, batch))
