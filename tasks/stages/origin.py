"""The stage that ties an experiment to the export of the one that `model.experiment` names."""

import subprocess
import sys
from contextlib import suppress

from ...training.errors import UserError
from ..config.params import Params
from ..workspace.contents import Contents
from ..workspace.layout import Layout
from ..workspace.resolved import Origin


def run(layout: Layout) -> None:
    params = Params.read(layout.root)
    parent = params.parent_of(layout.name) if layout.name in params.names else None
    content = parent and Contents(layout.root).digest(str(Layout(layout.root, parent).model))
    Origin(parent=parent, content=content).write(layout.origin)


def build_origin(layout: Layout, parent: str) -> None:
    """Build the parent of a new link. The `dvc repro` above us read its graph before the link."""
    with suppress(FileNotFoundError):
        if Origin.read(layout.origin).parent == parent:
            return
    command = [sys.executable, "-m", "dvc", "--wait-for-lock", "repro", f"origin@{layout.name}"]
    if subprocess.run(command, cwd=layout.root, check=False).returncode:
        raise UserError(f"{layout.name} starts from {parent}, which did not finish.")
