"""`fournee doctor`"""

import textwrap
from typing import Annotated

import typer


def doctor(
    name: Annotated[str, typer.Argument(help="An experiment that has trained, even in part.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the diagnosis as JSON; null if there is none.")
    ] = False,
) -> None:
    """Name a run's most important problem, and the one change to try."""
    from ..tasks.runs.past_runs import read_run
    from ..tasks.workspace.root import enter_workspace
    from ..training.diagnosis.doctor import diagnose

    run = read_run(enter_workspace(), name)
    found = diagnose(run)
    steps = f"{run.history.steps[-1].step:,} steps{'' if run.summary else ' so far'}"
    if as_json:
        print(found.model_dump_json(indent=2) if found else "null")
    elif found:
        print(f"{name} ({steps}): {found.problem}.\n")
        for label, text in (("Evidence", found.evidence), ("Remedy", found.remedy)):
            print(
                textwrap.fill(text, 100, initial_indent=f"{label:10}", subsequent_indent=" " * 10)
            )
        print(f"Try       {found.command}")
    else:
        print(f"{name} ({steps}) is healthy: no problem found.")
