"""`fournee predict`"""

from pathlib import Path
from typing import Annotated

import typer

ReadingOverrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="How to read the file, as in data.columns.prompt=body."
    ),
]


def predict(
    name: Annotated[str, typer.Argument(help="An experiment that has been trained.")],
    file: Annotated[str, typer.Argument(help="Or a folder, a glob, a Hub data set, an s3:// URL.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .csv or .jsonl file. By default, standard output."),
    ] = None,
    overrides: ReadingOverrides = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The longest answer. By default, twice the longest in training."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="By default 0, which is greedy.")
    ] = None,
) -> None:
    """Add the model's prediction to each row of a file. After a kill, the same command resumes."""
    from ..tasks.commands.new_data import anchored
    from ..tasks.commands.predict import predict
    from ..tasks.workspace.resolved import load_job
    from ..tasks.workspace.root import enter_workspace
    from .printing import say

    file, path = anchored(file), out and out.expanduser().resolve()
    job = load_job(enter_workspace(), name)
    predict(job, file, path, overrides or (), max_new_tokens, temperature)
    if out:
        say(f"The predictions are in {out}.")
