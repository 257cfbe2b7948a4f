"""`fournee chat`"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from ..training.display.terminal import printable


def chat(
    name: Annotated[str, typer.Argument(help="An experiment that has been trained.")],
    system: Annotated[
        str | None, typer.Option(help="A system prompt in place of the one used in training.")
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="An image for the first turn. It may be repeated."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy. By default 0, or 0.8 for plain text.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    seed: Annotated[int, typer.Option(min=0, help="The sampling seed.")] = 0,
) -> None:
    """Talk to an experiment's model. Each line of input is a turn."""
    from ..tasks.commands.chat import open_conversation
    from ..tasks.workspace.resolved import load_job
    from ..tasks.workspace.root import enter_workspace
    from ..training.data.sources.images import ImageReader
    from ..training.data.sources.records import RowError
    from ..training.errors import UserError
    from .printing import say

    reader = ImageReader.beside(str(Path("this shell").absolute()))

    def read_image(path: str) -> str:
        try:
            return reader(path.strip().strip("'\""))  # a terminal quotes a file that is dropped in
        except RowError as error:
            raise UserError(f"{str(error)[0].upper()}{str(error)[1:]}.") from None

    job, images = load_job(enter_workspace(), name), list(map(read_image, image or ()))
    conversation = open_conversation(job, system, max_new_tokens, temperature, seed)
    conversation.images = images
    interactive = sys.stdin.isatty()
    if interactive:
        say(
            "/new starts afresh, /image FILE shows an image with the next turn, Ctrl-C cuts an "
            "answer short, and Ctrl-D leaves."
        )
    for line in _lines(interactive):
        if line.strip() == "/new":
            conversation.turns.clear()
            continue
        screen = _Screen()
        try:
            if line.startswith("/image "):
                conversation.images.append(read_image(line.removeprefix("/image ")))
                continue
            conversation.say(line, screen.answer, screen.reasoning)
        except (KeyboardInterrupt, UserError) as error:
            if not interactive:
                raise
            say(str(error))
        print()


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        import readline  # noqa: F401  (it gives `input` editing and a history)
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        if line.strip():
            yield line


class _Screen:
    """The answer goes to the standard output, and its reasoning, dimmed, to the standard error."""

    is_reasoning = False

    def answer(self, piece: str) -> None:
        self.end_reasoning()
        print(printable(piece), end="", flush=True)

    def reasoning(self, piece: str) -> None:
        self.is_reasoning = True
        typer.secho(printable(piece), dim=True, nl=False, err=True)

    def end_reasoning(self) -> None:
        if self.is_reasoning:
            typer.echo(err=True)
        self.is_reasoning = False
