"""Telling DVC of a change to a stage's outputs that keeps their meaning."""

from contextlib import chdir

from ...tasks.workspace.layout import Layout
from .repro import open_repo


def accept_outputs(layout: Layout, stage: str) -> None:
    """Take the outputs as they now are for the stage's result, so that it does not run again."""
    with chdir(layout.root), open_repo(layout.root) as repo:
        from dvc.repo.commit import commit

        commit(repo, f"{layout.root / 'dvc.yaml'}:{stage}@{layout.name}", force=True)
