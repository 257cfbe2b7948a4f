"""The stage that ties an experiment to the export of the one that `model.experiment` names."""

import subprocess
import sys

from ...training.errors import UserError
from ..config.params import Params
from ..workspace.identity.resolution import parent_export
from ..workspace.layout import Layout
from ..workspace.resolved import ParentExport, write_if_changed


def run(layout: Layout) -> None:
    params = Params.read(layout.root)
    parent = params.parent_of(layout.name) if layout.name in params.names else None
    export = parent_export(layout.root, parent)
    if (export.content or not parent) and write_if_changed(export, layout.origin):
        layout.committed.unlink(missing_ok=True)


def build_origin(layout: Layout, parent: str) -> None:
    """Build the parent of a new link. The `dvc repro` above us read its graph before the link."""
    if ParentExport.of(layout).parent == parent:
        return
    command = [sys.executable, "-m", "dvc", "--wait-for-lock", "repro", f"origin@{layout.name}"]
    if subprocess.run(command, cwd=layout.root, check=False).returncode:
        raise UserError(f"{layout.name} starts from {parent}, which did not finish.")
