"""`fournee plan`"""

from typing import Annotated

import typer

from .run import Overrides


def plan(
    name: Annotated[str, typer.Argument(help="An experiment or a preset of params.yaml.")],
    overrides: Overrides = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="CARD", help="Plan on paper for this, as in a100-80gb.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="With --gpu: how many in all.")] = None,
    gpus_per_machine: Annotated[
        int | None, typer.Option(min=1, help="With --gpu: how many in one machine. By default, 8.")
    ] = None,
    mfu: Annotated[
        float | None,
        typer.Option(min=0.001, max=1, help="With --gpu: the share of their peak that they reach."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print plan.json.")] = False,
) -> None:
    """Forecast a run's time, memory, disk and cost, from a dry run or on paper."""
    from ..tasks.workspace.root import enter_workspace
    from ..training.errors import UserError
    from ..training.planning.plan import Plan
    from ..training.planning.wording import describe

    root = enter_workspace()
    if gpu is not None:
        from ..tasks.commands.paper_plan import paper_plan
        from ..training.planning.devices import find_gpu
        from ..training.planning.paper import Rental

        rental = Rental(find_gpu(gpu), gpus or 1, gpus_per_machine or Rental.per_machine, mfu)
        made = paper_plan(root, name, overrides or (), rental)
    elif gpus or gpus_per_machine or mfu:
        raise UserError(
            "--gpus, --gpus-per-machine and --mfu are for a plan on paper: add --gpu, as in "
            "--gpu a100-80gb. For this machine's GPUs, use --set hardware.devices=N."
        )
    else:
        from ..flows.pipeline import run_experiment
        from ..tasks.workspace.layout import Layout

        made = Plan.read(Layout(root, run_experiment(name, overrides or (), "dry_run")).plan)
    print(made.model_dump_json(indent=2) if as_json else describe(made))
