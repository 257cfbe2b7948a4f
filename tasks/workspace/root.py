"""A workspace: the folder with params.yaml, dvc.yaml, prefect.yaml and .dvc/."""

import logging
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...training.disk.files import write_atomically
from ...training.errors import UserError
from ..config.launched import FILE, Launched
from ..config.schema import SCHEMA_FILE, schema_text
from .migrations.experiments import migrate_experiments
from .migrations.pipeline_files import SHIPPED, pipeline_text, upgrade_pipeline_files

log = logging.getLogger(__name__)

_COPIED = "params.yaml prefect.yaml .dvcignore .dvc/config .dvc/.gitignore .dvc/stage.sh"
_UNTRACKED = "/.fournee/ /checkpoints/ /outputs/ /prepared/ /sweeps/ /dvc_plots/ /prefect.toml"
_TRACKED_HEADING = "# With these small files, a clone knows what has been done."
_TRACKED = f"""\
{_TRACKED_HEADING}
!/.fournee/
/.fournee/*
!/.fournee/experiments/
/.fournee/experiments/*/*
!/.fournee/experiments/*/identity/
!/.fournee/experiments/*/origin.json
!/.fournee/experiments/*/results/
!/.fournee/experiments/*/settings.json
!/outputs/
/outputs/*
!/outputs/*/
/outputs/*/*
!/outputs/*/push.json
/set-aside/
"""


def enter_workspace() -> Path:
    """Go to the workspace that holds the working directory. Paths in settings start there."""
    here = Path.cwd()
    root = next((path for path in (here, *here.parents) if (path / "params.yaml").exists()), None)
    if root is None:
        raise UserError(f"{here} is in no workspace. Make one with `fournee init`.")
    for needed in ("dvc.yaml", ".dvc/config", ".dvc/stage.sh"):
        if not (root / needed).is_file():
            raise UserError(f"{root} has params.yaml but no {needed}. `fournee init` adds it.")
    os.chdir(root)
    upgrade_workspace(root)
    return root


def upgrade_workspace(root: Path) -> None:
    upgrade_pipeline_files(root)
    with suppress(OSError):  # a read-only workspace can still be looked at
        _track_state(root / ".gitignore")
    migrate_experiments(root)


def create_workspace(root: Path, with_git: bool = False) -> tuple[list[str], list[str]]:
    """Write the files that `root` lacks. Returns those written, and those of the user's kept."""
    try:
        if (root / "dvc.yaml").exists() and b".dvc/stage.sh" not in (
            root / "dvc.yaml"
        ).read_bytes():
            raise UserError(f"{root} has a DVC pipeline of its own. Name another folder.")
        if with_git and not _is_in_git(root):
            _start_repository(root)
        files = _starter_files(root)
        kept = [place for place in files if os.path.lexists(root / place)]
        written = [place for place in files if place not in kept]
        for place in written:
            write_atomically(root / place, files[place])
        ignore_in_git(root, _UNTRACKED.split())
        _track_state(root / ".gitignore")
        upgrade_pipeline_files(root)
    except OSError as error:
        raise UserError(f"{root} cannot hold a workspace: {error.strerror}.") from None
    return written, kept


def _starter_files(root: Path) -> dict[str, bytes]:
    demo = [str(path.relative_to(SHIPPED)) for path in sorted(SHIPPED.glob("examples/demo/*.*"))]
    files = {place: (SHIPPED / place).read_bytes() for place in (*_COPIED.split(), *demo)}
    made = {"dvc.yaml": pipeline_text(), FILE: Launched().as_yaml(), SCHEMA_FILE: schema_text()}
    files |= {place: text.encode() for place, text in made.items()}
    if not _is_in_git(root):
        files[".dvc/config.local"] = b"[core]\n    no_scm = true\n"
    return files


def _is_in_git(root: Path) -> bool:
    return any((path / ".git").exists() for path in (root, *root.parents))


def _start_repository(root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    try:
        subprocess.run(["git", "init", "--quiet"], cwd=root, capture_output=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        log.warning("`git init` is missing or failed, so this workspace does without git.")
    else:
        log.info("Made a git repository.")


def ignore_in_git(root: Path, patterns: Sequence[str]) -> None:
    path = root / ".gitignore"
    present = path.read_bytes().split() if path.exists() else []
    _append(path, "".join(f"{line}\n" for line in patterns if line.encode() not in present))


def _track_state(path: Path) -> None:
    """Added once, so a user who keeps the heading can delete the lines under it."""
    present = path.read_bytes() if path.exists() else b""
    if b"/.fournee/" in present.split() and _TRACKED_HEADING.encode() not in present:
        _append(path, _TRACKED)
    elif b"!/.fournee/experiments/*/identity/" in present.split():
        ignore_in_git(path.parent, ["!/.fournee/experiments/*/results/"])


def _append(path: Path, lines: str) -> None:
    if lines:
        is_open = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
        with path.open("a", encoding="utf-8") as file:
            file.write("\n" * is_open + lines)
