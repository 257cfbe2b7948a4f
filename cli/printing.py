"""Results go to standard output, and messages to standard error. Neither reads markup."""

import sys

from rich.console import Console

from ..training.display.terminal import printable

console = Console(markup=False, highlight=False, emoji=False)


def show(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)
