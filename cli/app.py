"""The `fournee` command. A command imports what it needs when it runs, so `--help` is instant."""

import gc
import re
import sys

import typer

from ..training.errors import FourneeError, Stopped
from ..training.network.proxies import prepare_proxies
from ..training.network.telemetry import turn_telemetry_off
from .chat import chat
from .compare import compare
from .doctor import doctor
from .evaluate import evaluate
from .export import export
from .extend import extend
from .history import history
from .import_recipe import import_recipe
from .init import init
from .join import join
from .mark import mark
from .plan import plan
from .predict import predict
from .presets import presets
from .preview import preview
from .printing import say
from .remove import remove
from .rounds import rounds
from .run import run
from .selftest import selftest
from .serve import serve
from .status import status
from .sweep import sweep
from .up import up

app = typer.Typer(
    help="From raw data to a tested, published language model.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
COMMANDS = (
    init,
    presets,
    run,
    plan,
    preview,
    extend,
    status,
    predict,
    evaluate,
    chat,
    export,
    serve,
    doctor,
    compare,
    history,
    mark,
    sweep,
    rounds,
    remove,
    up,
    join,
    selftest,
)
for command in COMMANDS:
    app.command()(command)
app.command("import")(import_recipe)


@app.callback()
def _before_any_command() -> None:
    from ..tasks.logs import log_to_console

    turn_telemetry_off()
    prepare_proxies()
    log_to_console()


def _expand_overrides(arguments: list[str]) -> list[str]:
    """`--train.lr=1e-4`, which is how a W&B sweep agent passes it, is `--set train.lr=1e-4`."""
    return [re.sub(r"^--(?=\w+(\.\w+)+=)", "--set=", argument) for argument in arguments]


def main() -> None:
    gc.set_threshold(50_000)  # by default, collecting takes a third of Prefect's and DVC's imports
    try:
        app(_expand_overrides(sys.argv[1:]), prog_name="fournee")
    except FourneeError as error:
        say(str(error) if isinstance(error, Stopped) else f"Error: {error}")
        sys.exit(error.exit_code)
    except OSError as error:  # a full disk, or a folder that is not the user's
        where = f" {error.filename}:" if error.filename else ""
        say(f"Error:{where} {error.strerror or error}.")
        sys.exit(1)
