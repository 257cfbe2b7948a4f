"""What happens when a run ends or stalls. None of it changes a result."""

from .section import Section, setting


class FinishSettings(Section):
    """Send notifications, and shut the machine down."""

    notify: list[str] = setting(
        [],
        "Apprise URLs to notify when a run ends, fails, pauses or stalls. `$NAME` in one is taken "
        "from the environment.",
        exclude=True,  # they are secrets, so no file, dashboard or report gets them
        repr=False,
    )
    command: str | None = setting(
        None,
        "A shell command that ends the machine's bill. It runs once the run has ended for good "
        "and its work is safe. It needs `storage`, `push.repo` or `disk_survives`.",
        exclude=True,  # it often holds a token
        repr=False,
    )
    disk_survives: bool = setting(
        False, "The workspace's disk outlives `command`, so the work needs no copy elsewhere."
    )
    stall_minutes: float | None = setting(
        None,
        "A stage with no progress for this long is stopped and retried. By default 10 minutes, "
        "or for training ten times its longest forecast pause if that is more.",
        gt=0,
    )
