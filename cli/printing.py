"""Results go to standard output, and messages to standard error. Neither reads markup."""

import sys

from rich.console import Console

console = Console(markup=False, highlight=False, emoji=False)


def say(text: str) -> None:
    print(text, file=sys.stderr)
