"""What happens when a run ends or stalls. None of it changes a result."""

from .section import Section, setting


class FinishSettings(Section):
    """Tell somebody, and stop paying for the machine."""

    notify: list[str] = setting(
        [],
        "Apprise URLs to tell when a run ends, fails, pauses or stalls. `$NAME` in one is taken "
        "from the environment.",
        exclude=True,  # they are secrets, so no file, dashboard or report gets them
        repr=False,
    )
    command: str | None = setting(
        None,
        "A shell command, such as `sudo poweroff`, for when the run has ended for good and its "
        "work is safe.",
    )
    stall_minutes: float | None = setting(
        None,
        "Training that stands still for so long is stopped and resumed. By default, ten times "
        "its longest forecast pause, and at least 10 minutes.",
        gt=0,
    )
