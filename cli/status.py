"""`fournee status`"""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ..flows.status import Status

_COLOURS = {"up to date": "green", "running": "cyan", "failed": "red", "not run": "dim"}


def status(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="By default, all.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON line for each.")] = False,
) -> None:
    """Show each experiment's stages, progress, checkpoints and any failure."""
    from rich.text import Text

    from ..flows.ssh.whereabouts import with_remote_job
    from ..flows.status import survey
    from ..tasks.workspace.root import enter_workspace
    from ..training.display.terminal import printable
    from .printing import console, say

    root = enter_workspace()
    found = [with_remote_job(root, one) for one in survey(root, names or [])]
    if not found:
        say("There is no experiment yet. Add one to params.yaml, or run a preset.")
    for one in found:
        if as_json:
            print(one.model_dump_json())
            continue
        state = (one.state, _COLOURS.get(one.state, "yellow"))
        where = f" on {one.host}" if one.host else ""
        console.print(Text.assemble((one.name, "bold"), ": ", state, where), soft_wrap=True)
        for label, text in _details(one):
            lines = ("\n" + " " * 15).join(text.splitlines())
            console.print(f"  {label:<13}{printable(lines)}", soft_wrap=True)


def _details(one: "Status") -> list[tuple[str, str]]:
    if one.state == "not run":
        old = one.renamed_from
        return [("renamed", f"from {old}, whose training its next run takes over")] if old else []
    by_state: dict[str, list[str]] = {}
    for stage, state in one.stages.items():
        by_state.setdefault(state, []).append(stage)
    by_run: dict[str, list[str]] = {}
    for path in one.checkpoints:
        folder, _, step = path.rpartition("/")
        by_run.setdefault(folder, []).append(step)
    return [
        *((state, ", ".join(stages)) for state, stages in by_state.items()),
        *([("progress", str(one.progress))] if one.progress else []),
        *(("checkpoints", f"{', '.join(steps)} in {run}") for run, steps in by_run.items()),
        *([("cause", one.cause)] if one.cause else []),
    ]
