"""`fournee compare`"""

from pathlib import Path
from typing import Annotated

import typer


def compare(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Two or more experiments.")],
    page: Annotated[
        Path | None, typer.Option(help="Where the curves go. By default, outputs/compare.html.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Show the settings that differ between runs beside their results, and overlay their curves."""
    from pydantic_core import to_json

    from ..tasks.runs.past_runs import read_run
    from ..tasks.workspace.root import enter_workspace
    from ..training.errors import UserError
    from ..training.files import write_atomically
    from ..training.reporting import comparison
    from .columns import columns
    from .printing import say

    page = page and page.absolute()
    root = enter_workspace()
    runs = [read_run(root, name) for name in dict.fromkeys(names)]
    if len(runs) < 2:
        raise UserError("Name two or more experiments to compare. `fournee status` lists them.")
    page = page or Path("outputs", "compare.html")
    try:
        write_atomically(page, comparison.comparison_page(runs))
    except OSError as error:
        raise UserError(
            f"{page} cannot be written: {error.strerror}. Name another --page."
        ) from None

    if as_json:
        settings = comparison.differences(runs)
        table = {
            run.name: {"settings": {key: row[n] for key, row in settings.items()}} | run.results()
            for n, run in enumerate(runs)
        }
        print(to_json(table, indent=2, inf_nan_mode="strings").decode())
    else:
        rows = comparison.setting_rows(runs) | comparison.result_rows(runs)
        print(columns([["", *(run.name for run in runs)], *([k, *v] for k, v in rows.items())]))
    say(f"The curves are in {page}.")
