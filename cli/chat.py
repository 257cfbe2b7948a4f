"""`fournee chat`"""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer


def chat(
    name: Annotated[str, typer.Argument(help="An experiment that has been trained.")],
    system: Annotated[
        str | None, typer.Option(help="A system prompt in place of the one used in training.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy. By default 0, or 0.8 for plain text.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    seed: Annotated[int, typer.Option(min=0, help="Decides the draws.")] = 0,
) -> None:
    """Talk to an experiment's model. Each line of input is a turn."""
    from ..tasks.commands.chat import open_conversation
    from ..tasks.workspace.resolved import load_job
    from ..tasks.workspace.root import enter_workspace
    from ..training.errors import UserError
    from .printing import say

    job = load_job(enter_workspace(), name)
    conversation = open_conversation(job, system, max_new_tokens, temperature, seed)
    interactive = sys.stdin.isatty()
    if interactive:
        say("/new starts afresh, Ctrl-C cuts an answer short, and Ctrl-D leaves.")
    for line in _lines(interactive):
        if line.strip() == "/new":
            conversation.turns.clear()
            continue
        try:
            conversation.say(line, _show)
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


def _show(piece: str) -> None:
    """A model may write control characters, which the terminal would obey."""
    shown = (c for c in piece if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))
    print("".join(shown), end="", flush=True)
