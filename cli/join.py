"""fournee join"""

from typing import Annotated

import typer


def join(
    name: Annotated[str, typer.Argument(help="An experiment with hardware.nodes above 1.")],
) -> None:
    """Lend this machine's devices to a run that another machine leads in the same workspace."""
    from ..tasks.launching import machines
    from ..tasks.layout import Layout
    from ..tasks.params import check_name
    from ..tasks.workspace import enter_workspace

    check_name(name)
    machines.join(Layout(enter_workspace(), name))
