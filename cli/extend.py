"""`fournee extend`"""

from typing import Annotated

import typer

from .run import Overrides


def extend(
    name: Annotated[str, typer.Argument(help="An experiment whose training is finished.")],
    overrides: Overrides = None,
    until: Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after it.")] = None,
    as_name: Annotated[
        str | None, typer.Option("--name", help="Record the longer experiment under this name.")
    ] = None,
) -> None:
    """Train a finished run for longer, as a new experiment: --set train.steps=N."""
    from ..flows.stages import is_up_to_date
    from ..tasks.commands.extension import extension_of
    from ..tasks.workspace.request import read_request
    from ..tasks.workspace.resolved import load_job
    from ..tasks.workspace.root import enter_workspace
    from ..tasks.workspace.table import stages_until
    from ..training.errors import UserError
    from .run import run

    root = enter_workspace()
    if as_name == name:
        raise UserError(f"{name} stays as it is. Give the longer run another --name.")
    if not is_up_to_date(read_request(root, name), stages_until("train")):
        raise UserError(
            f"{name} is not trained to its end with its present settings. `fournee run {name}` "
            "does that, and then it can be extended."
        )
    run(name, extension_of(load_job(root, name), overrides or ()), until, as_name=as_name)
