"""`fournee remove`"""

from typing import Annotated

import typer


def remove(
    name: Annotated[str, typer.Argument(help="An experiment, as `fournee status` lists it.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    storage: Annotated[
        bool, typer.Option("--storage", help="Delete it from its `storage` too.")
    ] = False,
) -> None:
    """Delete an experiment's model, checkpoints, data and cached results from this machine."""
    from rich.filesize import decimal

    from ..tasks.workspace import removal
    from ..tasks.workspace.root import enter_workspace
    from .printing import say

    root = enter_workspace()
    plan = removal.plan_removal(root, name, from_storage=storage)
    if not yes:
        folders = "".join(f"\n  {folder.relative_to(root)}" for folder in plan.folders)
        say(f"This deletes the cached results of {name}, and {decimal(plan.size)} in:{folders}")
        if plan.storage:
            say(f"It also deletes its models and checkpoints in {plan.storage}.")
        typer.confirm("It cannot be undone. Continue?", abort=True, err=True)
    if plan.storage:  # first, while its settings are still known
        freed = removal.remove_from_storage(name, plan.storage)
        say(f"Removed {name} from {plan.storage}, which freed {decimal(freed)}.")
    say(f"Removed {name}, which freed {decimal(removal.remove(plan))}.")
    if plan.stays_in_params:
        say("It is still in params.yaml, so `dvc repro` would build it again.")
