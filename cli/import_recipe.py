"""`fournee import`"""

from pathlib import Path
from typing import Annotated

import typer


def import_recipe(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The recipe, as YAML.")],
    name: Annotated[str | None, typer.Option(help="By default, the file's name.")] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="The GPUs that the recipe ran on. By default, 1.")
    ] = None,
    trainer: Annotated[
        str | None, typer.Option(help="For TRL: sft, dpo, kto, orpo, simpo or grpo.")
    ] = None,
) -> None:
    """Print an Axolotl, LLaMA-Factory or TRL recipe as an experiment, to append to params.yaml."""
    from ..tasks.commands.importing import recipe
    from ..training.display.terminal import printable
    from .printing import say

    imported = recipe.import_recipe(file, name, gpus, trainer)
    recipe.refuse_taken(imported.name, Path())
    typer.echo(printable(imported.text).encode())  # params.yaml is UTF-8 in any locale
    say(f"Imported {imported.name} from {imported.tool}. Read its comments before you run it.")
    if imported.lost:
        say(f"Lost: {', '.join(imported.lost)}.")
