"""`fournee selftest`"""

from typing import Annotated

import typer


def selftest(
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Check that training is right on this machine, and time it. It needs no network."""
    from ..training.selftest.report import print_selftest

    if not print_selftest(as_json):
        raise typer.Exit(1)
