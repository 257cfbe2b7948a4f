"""`fournee run`"""

from typing import Annotated

import typer

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in train.lr=1e-4."),
]


def run(
    name: Annotated[str, typer.Argument(help="An experiment of params.yaml, or a preset.")],
    overrides: Overrides = None,
    until: Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after it.")] = None,
    resume: Annotated[
        str | None,
        typer.Option(metavar="CHECKPOINT", help="Resume from this one: a path, or step-N."),
    ] = None,
    as_name: Annotated[
        str | None, typer.Option("--name", help="Record the changed experiment under this name.")
    ] = None,
) -> None:
    """Run the stages of an experiment that are not done yet."""
    from pathlib import Path

    from ..flows.pipeline import run_experiment
    from ..tasks.evaluation.results import read_verdict
    from ..tasks.workspace.layout import Layout
    from ..tasks.workspace.resolved import load_job
    from .printing import say

    layout = Layout(Path(), run_experiment(name, overrides or (), until, resume, as_name))
    if until is None:
        say(f"The model is in {layout.model}, and its report is {layout.report}.")
        if verdict := read_verdict(load_job(layout.root, layout.name)):
            advice = (
                f" `fournee doctor {layout.name}` says what to change." if verdict.failed else ""
            )
            say(verdict.headline + advice)
