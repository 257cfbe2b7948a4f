"""dvc.yaml and dvc.lock as one experiment needs them, at a cost that the others do not raise.

For each stage, DVC's own `repro` parses the lock file twice and writes all of it out again.
"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from fournee.training.disk.files import write_atomically

from ...tasks.config.launched import FILE
from ...tasks.workspace.lockfile import lock_text, part_for, with_entry

if TYPE_CHECKING:
    from dvc.repo import Repo

_SOURCES = ("dvc.yaml", "params.yaml", FILE)
_last_read: dict[Path, tuple[list[bytes], Any]] = {}


def stages_of(repo: "Repo", name: str, as_before: bool = False) -> Any:
    """DVC's stages by their addresses, with the lock file's entries for `name` alone.

    `as_before` keeps the pipeline that was last read, so an edit cannot break a run half-way.
    """
    from dvc.dvcfile import ProjectFile

    root = Path(repo.root_dir)
    project: Any = ProjectFile(repo, str(root / "dvc.yaml"))
    sources = [(root / file).read_bytes() for file in _SOURCES if (root / file).exists()]
    read, earlier = _last_read.get(root, (None, None))
    if earlier and (read == sources or (as_before and earlier.resolver.has_key(f"train@{name}"))):
        project.contents, project.resolver = earlier.contents, earlier.resolver
    elif project.resolver:
        _last_read[root] = sources, project
    if (locked := _lock_for(root, name)) is not None:
        project.lockfile_contents = locked
    return project.stages


def record(stage: Any) -> None:
    """Write a finished stage's entry in dvc.lock."""
    from dvc.stage.serialize import to_lockfile
    from dvc.utils.serialize import dumps_yaml

    root = Path(stage.repo.root_dir)
    entry = dumps_yaml({"stages": to_lockfile(stage)}).removeprefix("stages:\n")
    if text := with_entry(lock_text(root), entry):
        write_atomically((root / "dvc.lock").resolve(), text)
    else:
        stage.dump(update_pipeline=False)


def _lock_for(root: Path, name: str) -> dict[str, Any] | None:
    """None leaves it to DVC to read the file, and to say what is wrong with it."""
    from dvc.exceptions import DvcException
    from dvc.schema import COMPILED_LOCKFILE_SCHEMA
    from dvc.utils.serialize import parse_yaml
    from dvc.utils.strictyaml import validate

    if not (text := part_for(name, lock_text(root))):
        return {}
    with suppress(DvcException):
        parsed = parse_yaml(text, "dvc.lock")
        return cast(dict[str, Any], validate(parsed, COMPILED_LOCKFILE_SCHEMA, text, "dvc.lock"))
    return None
