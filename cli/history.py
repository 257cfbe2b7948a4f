"""`fournee history`"""

from typing import Annotated

import typer


def history(
    name: Annotated[str, typer.Argument(help="An experiment, as `fournee status` lists it.")],
    as_json: Annotated[bool, typer.Option("--json", help="One JSON line for each.")] = False,
) -> None:
    """List an experiment's results, oldest first, and what changed before each."""
    from ..tasks.commands.history import result_lines
    from ..tasks.workspace.root import enter_workspace
    from ..training.evaluation.results.metrics import label
    from .columns import columns
    from .printing import say

    lines = result_lines(enter_workspace(), name)
    if not lines:
        say(f"{name} has not finished training yet. `fournee status {name}` shows how far it came.")
    elif as_json:
        print(*(line.model_dump_json() for line in lines), sep="\n")
    else:
        metrics = list(dict.fromkeys(metric for line in lines for metric in line.tasks))
        rows = [
            [
                line.name + (" (current)" if line.current else ""),
                f"{line.finished.astimezone():%Y-%m-%d %H:%M}",
                f"{line.steps:,}",
                *(f"{line.tasks[m]:.4f}" if m in line.tasks else "" for m in metrics),
                "" if line.loss is None else f"{line.loss:.4f}",
                "; ".join(line.changes),
            ]
            for line in lines
        ]
        scores = [*map(label, metrics), "Held-out loss"]
        print(columns([["Result", "Finished", "Steps", *scores, "What differed"], *rows]))
        if len(lines) > 1:
            say(f"To see two side by side: fournee compare {lines[-2].name} {lines[-1].name}")
