"""`fournee rounds`"""

from typing import Annotated

import typer

from .run import Overrides


def rounds(
    name: Annotated[str, typer.Argument(help="An experiment with a `rounds` section.")],
    overrides: Overrides = None,
) -> None:
    """Improve a model by rounds of rejection sampling."""
    from ..flows.rounds import run_rounds
    from ..training.display.units import count, number, percent
    from ..training.evaluation.generation.results import Generations
    from .columns import columns
    from .printing import say

    last = run_rounds(name, overrides or ())
    table = [["round", "valid", "distinct", "kept", "mean reward"]]
    for r in Generations.read(last.generations).rounds:
        sizes = (percent(r.valid / r.sampled), count(r.distinct), count(r.kept))
        table.append([str(r.number), *sizes, number(r.mean_reward)])
    print(columns(table))
    model, report = (path.relative_to(last.root) for path in (last.model, last.report))
    say(f"The last round's model is in {model}, and its report is {report}.")
