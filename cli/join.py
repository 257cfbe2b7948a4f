"""`fournee join`"""

from typing import Annotated

import typer


def join(
    name: Annotated[str, typer.Argument(help="An experiment with hardware.nodes above 1.")],
) -> None:
    """Join a multi-node run that another machine started in the same workspace."""
    from ..flows.status import survey
    from ..tasks.config.params import Params
    from ..tasks.workspace.layout import Layout
    from ..tasks.workspace.root import enter_workspace

    root = enter_workspace()
    Params.read(root).require(name)  # or it would wait forever
    from ..tasks.launch import machines

    machines.join(Layout(root, name), lambda: survey(root, [name])[0].stages["train"] == "done")
