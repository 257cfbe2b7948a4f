"""The stage that ties an experiment to the export of the one that `model.experiment` names."""

import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..training.errors import UserError, did_you_mean
from .contents import Contents
from .launched import Launched, Recipe
from .layout import Layout
from .params import Params
from .resolved import Origin


def run(layout: Layout) -> None:
    params = Params.read(layout.root)
    parent = params.parent_of(layout.name) if layout.name in params.names else None
    content = parent and Contents(layout.root).digest(str(Layout(layout.root, parent).model))
    Origin(parent=parent, content=content).write(layout.origin)


def check_ancestry(params: Params, name: str) -> None:
    line = [name]
    known = [*params.names, *params.presets]
    while parent := params.parent_of(line[-1]):
        if parent not in known:
            raise UserError(
                f"model.experiment of {line[-1]} is {parent}, which is no experiment or preset."
                + did_you_mean(parent, known)
            )
        if parent in line:
            circle = " starts from ".join([*line, parent])
            raise UserError(f"{circle}, which is a circle. Change one model.experiment.")
        params.load(parent)
        line.append(parent)


def link_parents(root: Path, launched: Launched) -> None:
    """Write down who starts from whom: dvc.yaml cannot follow `extends` to find out."""
    params = Params.read(root)
    params = replace(params, launched=launched.launched)
    launched.parents, waiting = {}, params.names
    while waiting:
        name = waiting.pop(0)
        with suppress(UserError):  # that experiment's own settings stage will say so
            if parent := params.parent_of(name):
                check_ancestry(params, name)
                launched.parents[name] = parent
                if parent not in params.names:
                    launched.launched[parent] = Recipe(extends=parent)
                    waiting.append(parent)


def build_origin(layout: Layout, parent: str) -> None:
    """Build the parent of a new link. The `dvc repro` above us read its graph before the link."""
    with suppress(FileNotFoundError):
        if Origin.read(layout.origin).parent == parent:
            return
    command = [sys.executable, "-m", "dvc", "--wait-for-lock", "repro", f"origin@{layout.name}"]
    if subprocess.run(command, cwd=layout.root, check=False).returncode:
        raise UserError(f"{layout.name} starts from {parent}, which did not finish.")
