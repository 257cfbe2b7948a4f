"""`fournee compare`"""

from pathlib import Path
from typing import Annotated

import typer


def compare(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME...", help="Two or more, each a name or NAME@K from `history`."
        ),
    ],
    page: Annotated[
        Path | None, typer.Option(help="Where the curves go. By default, outputs/compare.html.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
) -> None:
    """Show how runs differ in settings, data and results, and which is best beyond the noise."""
    from pydantic_core import to_json

    from ..tasks.runs.past_runs import read_run
    from ..tasks.workspace.results.history import locate
    from ..tasks.workspace.root import enter_workspace
    from ..training.diagnosis.data_differences import PreparedData, data_differences
    from ..training.diagnosis.ranking import rank_runs
    from ..training.disk.files import write_atomically
    from ..training.errors import UserError
    from ..training.reporting import comparison
    from .columns import columns
    from .printing import say, show

    page = page and page.absolute()
    root = enter_workspace()
    layouts = {name: locate(root, name) for name in names}
    runs = [read_run(root, name) for name in layouts]
    if len(runs) < 2:
        raise UserError("Name two or more experiments to compare. `fournee status` lists them.")
    first, *others = (PreparedData(name, at.rows, at.tokens) for name, at in layouts.items())
    data = [[], *(list(data_differences(first, other)) for other in others)]
    differences, result = [sentence for of in data for sentence in of], rank_runs(runs)
    page = page or Path("outputs", "compare.html")
    try:
        write_atomically(page, comparison.comparison_page(runs, differences))
    except OSError as error:
        raise UserError(
            f"{page} cannot be written: {error.strerror}. Name another --page."
        ) from None

    if as_json:
        settings = comparison.differences(runs)
        changes = comparison.against_first(runs)
        table = {
            run.name: {"settings": {key: row[n] for key, row in settings.items()}}
            | run.results()
            | {
                "against_first": changes[n],
                "data_differences": data[n],
                "winner": run.name == result.winner,
            }
            for n, run in enumerate(runs)
        }
        print(to_json(table, indent=2, inf_nan_mode="strings").decode())
    else:
        rows = (
            comparison.setting_rows(runs)
            | comparison.result_rows(runs)
            | comparison.interval_rows(runs)
        )
        show(columns([["", *(run.name for run in runs)], *([k, *v] for k, v in rows.items())]))
        show("", *differences, result.explanation)
    say(f"The curves are in {page}.")
