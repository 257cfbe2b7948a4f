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
    from ..tasks.evaluation.results import read_verdict
    from ..tasks.runs.past_runs import read_run
    from ..tasks.workspace.migrations.known_faults import faults_notice
    from ..tasks.workspace.resolved import load_job
    from ..tasks.workspace.root import enter_workspace
    from ..training.diagnosis.doctor import diagnose
    from .printing import say, show

    root = enter_workspace()
    run = read_run(root, name)
    job = load_job(root, name)
    verdict = read_verdict(job) if run.metrics else None
    found = verdict.diagnosis if verdict else diagnose(run)
    if notice := faults_notice(job.layout):
        say(notice)
    if as_json:
        print(found.model_dump_json(indent=2) if found else "null")
        return
    steps = f"{run.history.steps[-1].step:,} steps{'' if run.summary else ' so far'}"
    rows = {"Verdict": verdict.headline if verdict else f"None yet: `fournee run {name}` gives it."}
    if found:
        show(f"{name} ({steps}): {found.problem}.", "")
        rows |= {"Evidence": found.evidence, "Remedy": found.remedy}
    else:
        show(f"{name} ({steps}) is healthy: no problem found.")
    for label, text in rows.items():
        show(textwrap.fill(text, 100, initial_indent=f"{label:10}", subsequent_indent=" " * 10))
    if found:
        show(f"Try       {found.command}")
