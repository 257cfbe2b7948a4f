"""`fournee mark`"""

from typing import Annotated

import typer


def mark(
    name: Annotated[str, typer.Argument(help="An experiment that has run.")],
    word: Annotated[
        str | None,
        typer.Argument(metavar="[MARK]", help="baseline, tuning, stable, failed or none."),
    ] = None,
    preset: Annotated[
        str | None,
        typer.Option(metavar="NEW_NAME", help="Print its overrides as a preset for params.yaml."),
    ] = None,
) -> None:
    """Mark a run, show its mark, or print its overrides as a preset to keep."""
    from ..tasks.workspace.bookkeeping.marks import as_preset, mark_of, set_mark
    from ..tasks.workspace.resolved import load_job
    from ..tasks.workspace.root import enter_workspace
    from .printing import say

    root = enter_workspace()
    layout = load_job(root, name).layout
    kept = as_preset(root, name, preset) if preset is not None else None
    if word is not None:
        set_mark(layout, word)
        say(f"{name} has no mark now." if word == "none" else f"{name} is marked {word}.")
    if kept:
        print(kept, end="")
    elif word is None:
        print(mark_of(layout) or "none")
