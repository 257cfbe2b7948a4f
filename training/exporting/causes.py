"""Why a program failed, from all that it printed."""

import re

_FAILURE = re.compile(r"error|fail|fatal|exception|assert|out of memory", re.IGNORECASE)
_MAX_LINES, _MAX_LINE_LENGTH = 6, 300


def cause_lines(output: str) -> list[str]:
    """The lines that name a failure, or else the last ones. A cause need not come last: its
    consequences follow it, and a logger's thread may write before or after the main one."""
    lines = [line.strip()[:_MAX_LINE_LENGTH] for line in output.splitlines() if line.strip()]
    if "Traceback (most recent call last):" in lines:  # Python does end with its cause
        return lines[-1:]
    named = list(dict.fromkeys(filter(_FAILURE.search, lines)))
    if len(named) > _MAX_LINES:
        del named[_MAX_LINES // 2 : -_MAX_LINES // 2]
    return named or lines[-_MAX_LINES:]
