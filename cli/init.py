"""`fournee init`"""

from pathlib import Path
from typing import Annotated

import typer


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if need be.")] = Path(),
) -> None:
    """Make a workspace, in a git repository. Files that are already there are kept."""
    from ..tasks.workspace.root import create_workspace
    from .printing import say

    written, kept = create_workspace(folder.resolve(), with_git=True)
    if kept:
        say(f"Kept your {', '.join(kept)}.")
    if written:
        say(f"Wrote {', '.join(written)}.")
    say(f"{folder.resolve()} is a workspace. Edit its params.yaml, or try `fournee run demo`.")
