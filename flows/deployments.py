"""What a run needs when a Prefect worker starts it."""

import os
from pathlib import Path


def find_workspace(registered: str) -> dict[str, str]:
    """The pull step of prefect.yaml. A container need not have the path that was registered."""
    os.chdir(os.environ.get("FOURNEE_WORKSPACE") or registered)
    return {"directory": str(Path.cwd())}
