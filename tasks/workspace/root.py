"""A workspace: the folder with params.yaml, dvc.yaml, prefect.yaml and .dvc/."""

import os
from pathlib import Path

from ...training.errors import UserError
from ...training.files import write_atomically
from ..config.launched import FILE, Launched
from ..config.schema import SCHEMA_FILE, schema_text
from .upgrade import SHIPPED, pipeline_text, upgrade

_COPIED = "params.yaml prefect.yaml .dvcignore .dvc/config .dvc/.gitignore .dvc/stage.sh"
_UNTRACKED = "/.fournee/ /checkpoints/ /outputs/ /prepared/ /sweeps/ /dvc_plots/"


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
    upgrade(root)
    return root


def create_workspace(root: Path) -> tuple[list[str], list[str]]:
    """Write the files that `root` lacks. Returns those written, and those of the user's kept."""
    files = _starter_files(root)
    try:
        kept = [place for place in files if os.path.lexists(root / place)]
        if "dvc.yaml" in kept and b".dvc/stage.sh" not in (root / "dvc.yaml").read_bytes():
            raise UserError(f"{root} has a DVC pipeline of its own. Name another folder.")
        written = [place for place in files if place not in kept]
        for place in written:
            write_atomically(root / place, files[place])
        _ignore_in_git(root / ".gitignore")
        upgrade(root)
    except OSError as error:
        raise UserError(f"{root} cannot hold a workspace: {error.strerror}.") from None
    return written, kept


def _starter_files(root: Path) -> dict[str, bytes]:
    demo = [str(path.relative_to(SHIPPED)) for path in sorted(SHIPPED.glob("examples/demo/*.*"))]
    files = {place: (SHIPPED / place).read_bytes() for place in (*_COPIED.split(), *demo)}
    made = {"dvc.yaml": pipeline_text(), FILE: Launched().as_yaml(), SCHEMA_FILE: schema_text()}
    files |= {place: text.encode() for place, text in made.items()}
    if not any((path / ".git").exists() for path in (root, *root.parents)):
        files[".dvc/config.local"] = b"[core]\n    no_scm = true\n"
    return files


def _ignore_in_git(path: Path) -> None:
    present = path.read_bytes() if path.exists() else b""
    missing = [line for line in _UNTRACKED.split() if line.encode() not in present.split()]
    if missing:
        gap = "\n" if present and not present.endswith(b"\n") else ""
        with path.open("a", encoding="utf-8") as file:
            file.write(gap + "".join(f"{line}\n" for line in missing))
