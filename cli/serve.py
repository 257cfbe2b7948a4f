"""`fournee serve`"""

from typing import Annotated

import typer


def serve(
    name: Annotated[str, typer.Argument(help="An experiment that has been trained.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    gguf: Annotated[
        str | None,
        typer.Option(metavar="QUANTIZATION", help="Which GGUF file. By default, the first."),
    ] = None,
) -> None:
    """Serve an experiment's model on this machine, with OpenAI's API."""
    from contextlib import suppress

    from ..tasks.commands.serve import serving
    from ..tasks.stopping import stopping_at_once
    from ..tasks.workspace.resolved import load_job
    from ..tasks.workspace.root import enter_workspace
    from ..training.errors import Stopped

    job = load_job(enter_workspace(), name)
    with suppress(Stopped), stopping_at_once(), serving(job, port, gguf) as (server, curl):
        print(f"{name} answers at {server.url}/v1 until Ctrl-C. Try:\n{curl}", flush=True)
        server.process.wait()
        raise server.failure()
