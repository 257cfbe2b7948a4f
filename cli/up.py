"""`fournee up`"""

from typing import Annotated

import typer


def up(
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The server's port. By default, 4200.")
    ] = None,
) -> None:
    """Start a Prefect server and a worker on this machine, with the deployments registered."""
    from ..flows.worker import serve
    from ..tasks.workspace.root import enter_workspace

    serve(enter_workspace(), port)
