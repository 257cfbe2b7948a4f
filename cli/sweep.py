"""`fournee sweep`"""

from typing import Annotated

import typer

from .run import Overrides

_DEFAULT_TRIALS = 10


def sweep(
    experiment: Annotated[str, typer.Argument(help="The experiment or preset to start from.")],
    vary: Annotated[
        list[str],
        typer.Option(metavar="KEY=VALUES", help="As in train.lr=1e-5..1e-3 or model.depth=2,4,6."),
    ],
    overrides: Overrides = None,
    search: Annotated[
        str | None,
        typer.Option(help="grid, random or bayes. By default, bayes with a range, or else grid."),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(min=1, help="How many in all. By default, the whole grid or 10.")
    ] = None,
    stop_early: Annotated[bool, typer.Option(help="Prune trials that trail the others.")] = True,
    name: Annotated[str | None, typer.Option(help="Names the sweep and its trials.")] = None,
) -> None:
    """Search for the best settings. The same command resumes an interrupted sweep."""
    from ..flows.sweep import Sweep, run_sweep
    from ..tasks.commands.sweep_design import design_sweep
    from ..tasks.workspace.root import enter_workspace
    from ..training.errors import UserError
    from .columns import columns
    from .printing import say

    root = enter_workspace()
    design = design_sweep(root, experiment, vary, overrides or (), search)
    if design.search == "grid":
        trials = min(trials or design.grid_size, design.grid_size)
    asked = Sweep(root, name or design.default_name, design, trials or _DEFAULT_TRIALS, stop_early)
    results = run_sweep(asked)

    print(columns(results.table()))
    if results.law:
        print(f"\n{results.label} = {results.law}")
    page = asked.page.relative_to(root)
    if results.best is None:
        raise UserError(f"No trial finished. {page} says why; change what --vary allows.")
    say(f"{results.conclusion} The curves are in {page}.")
