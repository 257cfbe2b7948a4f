"""`fournee evaluate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .predict import ReadingOverrides

if TYPE_CHECKING:
    from ..tasks.commands.other_model import OtherMetrics


def evaluate(
    name: Annotated[str, typer.Argument(help="An experiment that has run here.")],
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="A checkpoint's path, or step-N. By default, the newest."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Any other model, as a Hub id or a folder, to score instead.")
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Score on these rows in place of the held-out ones."),
    ] = None,
    rows: Annotated[
        int | None, typer.Option(min=1, help="With --data: answer only a sample of this many.")
    ] = None,
    overrides: ReadingOverrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
) -> None:
    """Score the model on other rows, or a checkpoint or any other model. It never trains."""
    from contextlib import nullcontext

    from ..tasks.commands.new_data import anchored
    from ..tasks.commands.other_data import evaluate_export, with_test_rows
    from ..tasks.commands.other_model import OtherMetrics, evaluate_other
    from ..tasks.stages.evaluate import choose_checkpoint, evaluate_checkpoint
    from ..tasks.workspace.resolved import load_job
    from ..tasks.workspace.root import enter_workspace
    from ..training.errors import UserError
    from .columns import columns
    from .printing import say, show

    if checkpoint and model:
        raise UserError("Give --checkpoint or --model, not both.")
    if (rows or overrides) and data is None:
        raise UserError("--rows and --set are about the file of --data. Name one, or remove them.")
    # Before the working directory changes.
    checkpoint, model, file = _found(checkpoint), _found(model), data is not None and anchored(data)
    own = load_job(enter_workspace(), name)
    with with_test_rows(own, file, overrides or (), rows) if file else nullcontext(own) as job:
        if model:
            label, metrics = Path(model).name, evaluate_other(job, model)
        elif file and not checkpoint:
            label, metrics = name, evaluate_export(job)
        else:
            chosen = choose_checkpoint(own, checkpoint)
            label, metrics = chosen.name, evaluate_checkpoint(job, chosen)
    if as_json:
        print(metrics.model_dump_json(indent=2))
    else:
        show(columns(metrics.table("base", label)))
        if isinstance(metrics, OtherMetrics):
            _print_against_trained(metrics, name)
    if file:
        say(f"The results are in {job.layout.outputs.relative_to(job.layout.root)}.")


def _found(path: str | None) -> str | None:
    return str(Path(path).resolve()) if path and Path(path).exists() else path


def _print_against_trained(metrics: "OtherMetrics", name: str) -> None:
    from ..training.evaluation.results.conclusion import in_words
    from ..training.evaluation.results.metrics import label
    from .printing import show

    own = (
        "" if metrics.trained_tests_passed is None else f" ({name}: {metrics.trained_tests_passed})"
    )
    show(f"\nIt passes {metrics.tests_passed} of {metrics.tests} generation tests{own}.")
    for metric, comparison in metrics.against_trained.items():
        outcome = {"better": "Better than", "worse": "Worse than", "unclear": "Not told apart from"}
        show(f"{outcome[comparison.outcome]} {name}: {in_words(label(metric), comparison, name)}")
