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
    on: Annotated[
        str | None,
        typer.Option(
            metavar="HOST[:FOLDER]", help="Run it there, through ssh, and fetch its work."
        ),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="With --on: return once it has started.")
    ] = False,
    stop: Annotated[
        bool, typer.Option("--stop", help="With --on: save, stop, and fetch the checkpoint.")
    ] = False,
    python: Annotated[
        str,
        typer.Option(metavar="PATH", help="With --on: use this Python there, and install nothing."),
    ] = "",
    variables: Annotated[
        list[str] | None,
        typer.Option("--env", metavar="NAME", help="With --on: also send this variable."),
    ] = None,
    skip_selftest: Annotated[
        bool, typer.Option("--skip-selftest", help="With --on: do not test a new machine first.")
    ] = False,
) -> None:
    """Run the stages of an experiment that are not done yet, here or on another machine."""
    from pathlib import Path

    from ..tasks.evaluation.results import read_verdict
    from ..tasks.workspace.layout import Layout
    from ..tasks.workspace.resolved import load_job
    from ..training.errors import UserError
    from .printing import say

    if on is None:
        from ..flows.pipeline import run_experiment

        if detach or stop or python or variables or skip_selftest:
            raise UserError("--detach, --stop, --python, --env and --skip-selftest need --on HOST.")
        done = run_experiment(name, overrides or (), until, resume, as_name)
    else:
        from ..flows.ssh.host import Host
        from ..flows.ssh.session import RemoteOptions, run_on_host

        if resume:
            raise UserError("With --on, a run resumes from its newest checkpoint. Drop --resume.")
        if detach and stop:
            raise UserError("--stop waits for the save and fetches it. Drop --detach.")
        host = Host.parse(on)
        options = RemoteOptions(host, detach, stop, python, variables or (), not skip_selftest)
        done = run_on_host(name, options, overrides or (), until, as_name)
    if done and until is None:
        layout = Layout(Path(), done)
        say(f"The model is in {layout.model}, and its report is {layout.report}.")
        if verdict := read_verdict(load_job(layout.root, layout.name)):
            advice = (
                f" `fournee doctor {layout.name}` says what to change." if verdict.failed else ""
            )
            say(verdict.headline + advice)
