"""`fournee evaluate`"""

from typing import Annotated

import typer


def evaluate(
    name: Annotated[str, typer.Argument(help="An experiment that has run here.")],
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="A checkpoint's path, or step-N. By default, the newest."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
) -> None:
    """Evaluate one checkpoint, also while training goes on."""
    from pathlib import Path

    from ..tasks.stages.evaluate import choose_checkpoint, evaluate_checkpoint
    from ..tasks.workspace.resolved import load_job
    from ..tasks.workspace.root import enter_workspace
    from ..training.units import number
    from .columns import columns

    if checkpoint and Path(checkpoint).exists():
        checkpoint = str(Path(checkpoint).resolve())  # before the working directory changes
    job = load_job(enter_workspace(), name)
    chosen = choose_checkpoint(job, checkpoint)
    metrics = evaluate_checkpoint(job, chosen)
    if as_json:
        print(metrics.model_dump_json(indent=2))
        return
    rows = [[what, number(base), number(tuned)] for what, base, tuned in metrics.side_by_side()]
    print(columns([["", "base", chosen.name], *rows]))
