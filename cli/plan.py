"""`fournee plan`"""

from typing import Annotated

import typer

from .printing import show
from .run import Overrides


def plan(
    name: Annotated[str, typer.Argument(help="An experiment of params.yaml, or a preset.")],
    overrides: Overrides = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GPU",
            help="Plan on paper for a100-80gb, h100,price=2.5 or NAME,memory=GB,tflops=N. "
            "Repeat it to compare GPUs.",
        ),
    ] = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="With --gpu: how many in all.")] = None,
    gpus_per_machine: Annotated[
        int | None, typer.Option(min=1, help="With --gpu: how many in one machine. By default, 8.")
    ] = None,
    mfu: Annotated[
        float | None,
        typer.Option(
            min=0.001, max=1, help="With --gpu: the model FLOPs utilization, from 0 to 1."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print plan.json.")] = False,
) -> None:
    """Forecast a run's time, memory, disk and cost, from a dry run or on paper."""
    from pydantic_core import to_json

    from ..tasks.workspace.root import enter_workspace
    from ..training.errors import UserError
    from ..training.planning.formatting import comparison_table, describe
    from .columns import columns

    root, spent = enter_workspace(), ""
    if gpu:
        from ..tasks.commands.paper_plan import paper_plans
        from ..training.planning.offers import Offer
        from ..training.planning.paper import Rental

        each_machine = gpus_per_machine or Rental.per_machine
        offers = map(Offer.parse, gpu)
        rentals = [Rental(one.gpu, gpus or 1, each_machine, mfu, one.price) for one in offers]
        plans = dict(zip(gpu, paper_plans(root, name, overrides or (), rentals), strict=True))
    elif gpus or gpus_per_machine or mfu:
        raise UserError(
            "--gpus, --gpus-per-machine and --mfu are for a plan on paper: add --gpu, as in "
            "--gpu a100-80gb. For this machine's GPUs, use --set hardware.devices=N."
        )
    else:
        from ..flows.plan import plan_here

        plans = {}
        plans[name], spent = plan_here(name, overrides or ())
    made, *others = plans.values()
    if as_json:
        print(to_json(plans if others else made, indent=2).decode())
    elif others:
        show("Estimates on paper. With one --gpu, a plan gives its range and its assumptions.\n")
        show(columns(comparison_table(plans)))
    else:
        show(describe(made, spent))
