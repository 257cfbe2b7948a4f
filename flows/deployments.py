"""What a run needs when a Prefect worker starts it."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any


def find_workspace(registered: str) -> dict[str, str]:
    """The pull step of prefect.yaml. A container need not have the path that was registered."""
    os.chdir(os.environ.get("FOURNEE_WORKSPACE") or registered)
    return {"directory": str(Path.cwd())}


def is_overtaken() -> bool:
    """Whether a schedule made this run, and the time of its next one has come too.

    A worker that comes back starts every run that it missed. Only the last of them should train.
    """
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.context import FlowRunContext

    context = FlowRunContext.get()
    run = context and context.flow_run
    if not (context and run and run.auto_scheduled and run.expected_start_time):
        return False
    due = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [run.deployment_id]},
            "expected_start_time": {
                "after_": run.expected_start_time,
                "before_": datetime.now(UTC),
            },
        }
    )
    others: Any = context.client.read_flow_runs(flow_run_filter=due)
    return run.run_count <= 1 and any(  # more: somebody has pressed Retry
        other.auto_scheduled
        and other.parameters == run.parameters
        and other.expected_start_time != run.expected_start_time
        for other in others
    )
