"""All that knows DVC's insides: its cache's layout, its config and its commit.

pyproject.toml pins DVC's minor version for this module. DVC is imported late, as that takes a
second.
"""

import configparser
import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ....training.disk.files import write_atomically
from ....training.network.telemetry import turn_telemetry_off
from ..layout import Layout

log = logging.getLogger(__name__)

_REMOTE = "storage"
_IGNORE_NOTHING = """\
# Written by Fournée. DVC must cache every file of a result, whatever another .dvcignore says.
!*
"""


def cache_folder(root: Path) -> Path:
    config = configparser.ConfigParser(interpolation=None, strict=False)
    with suppress(configparser.Error, UnicodeError):  # for DVC to report
        config.read([root / ".dvc/config", root / ".dvc/config.local"])
    named = config.get("cache", "dir", fallback="cache").strip("\"'")
    return root / ".dvc" / Path(named).expanduser()


def object_path(digest: str) -> str:
    """Where a cache or a remote keeps the file with this MD5, or the listing of a folder."""
    return f"files/md5/{digest[:2]}/{digest[2:]}"


def md5_of(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def listings(files: Mapping[str, str]) -> dict[str, bytes]:
    """DVC's listing of each top folder among `files` (path to MD5), by the listing's digest."""
    folders = defaultdict(list)
    for path in sorted(files):
        folder, _, inside = path.partition("/")
        if inside:
            folders[folder].append({"md5": files[path], "relpath": inside})
    contents = (json.dumps(entries).encode() for entries in folders.values())
    return {f"{md5_of(content)}.dir": content for content in contents}


def objects(files: Mapping[str, str]) -> set[str]:
    """The paths in a cache or a remote that these files take."""
    return set(map(object_path, [*files.values(), *listings(files)]))


def overrule_dvcignore(layout: Layout) -> None:
    """The rules nearest to a file win."""
    for folder in (layout.outputs, layout.prepared, layout.state):
        if not (path := folder.parent / ".dvcignore").exists():
            write_atomically(path, _IGNORE_NOTHING)


def register_remote(root: Path, url: str) -> None:
    """Name the remote in .dvc/config, for `dvc pull` and `dvc push`."""
    from dvc.config import Config

    config: Any = Config(str(root / ".dvc"))
    # A clone gets the first level from git. The second follows the experiment that runs here.
    is_tracked = _REMOTE in config.read("repo")["remote"]
    if is_tracked and config["remote"][_REMOTE].get("url") == url:
        return
    has_default = config["core"].get("remote", _REMOTE) != _REMOTE
    for level in ("local",) if is_tracked else ("repo", "local"):
        with config.edit(level) as sections:
            sections["remote"].setdefault(_REMOTE, {})["url"] = url
            if not has_default:
                sections["core"]["remote"] = _REMOTE


def commit(layout: Layout, stages: Collection[str]) -> bool:
    """`dvc commit` for several stages, with one write of dvc.lock. Returns whether it worked.

    No result depends on it: the store has them all, and the next launch tries again.
    """
    from dvc.exceptions import DvcException

    try:
        with _locked_repo(layout.root) as repo:
            own = _stages_of(repo, layout)
            chosen = [stage for stage in own if stage.name.partition("@")[0] in stages]
            for stage in chosen:
                stage.save(allow_missing=True, run_cache=False)
                for output in filter(lambda output: output.exists, stage.outs):
                    output.commit()
            if chosen:
                chosen[0].dvcfile.dump_stages(chosen, update_pipeline=False)
    except (DvcException, OSError) as error:
        reason = str(error).strip().rstrip(".")
        log.warning("DVC could not record the results of %s: %s.", layout.name, reason)
        return False
    return True


def forget(layout: Layout) -> None:
    """Take the experiment's stages out of dvc.lock. `dvc remove` would edit dvc.yaml too."""
    from dvc.utils.serialize import ParseError, modify_yaml

    if not (path := layout.root / "dvc.lock").exists():
        return
    with _locked_repo(layout.root), suppress(ParseError), modify_yaml(str(path)) as lock:
        stages = lock.get("stages") or {}
        for address in [address for address in stages if address.endswith(f"@{layout.name}")]:
            del stages[address]


@contextmanager
def _locked_repo(root: Path) -> Iterator[Any]:
    turn_telemetry_off()
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.CRITICAL)
    # Git has no part in a commit, and a workspace may have been copied out of its repository.
    with Repo(str(root), config={"core": {"no_scm": True}}, _wait_for_lock=True) as repo, repo.lock:
        yield repo


def _stages_of(repo: Any, layout: Layout) -> list[Any]:
    from dvc.exceptions import DvcException

    query = str(layout.root / "dvc.yaml"), f"*@{layout.name}"
    try:
        return repo.stage.load_glob(*query)
    except DvcException as error:
        if not str(getattr(error, "path", "")).endswith("dvc.lock"):
            raise
    (layout.root / "dvc.lock").replace(layout.root / ".dvc" / "tmp" / "dvc.lock.broken")
    log.warning("dvc.lock was damaged. Each experiment's next run rebuilds its part.")
    return repo.stage.load_glob(*query)
