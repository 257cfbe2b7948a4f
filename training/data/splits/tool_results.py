"""Detects tool data that teaches a model to make calls, and never to use their results."""

from itertools import pairwise
from pathlib import Path

from ..row import Row
from .rows import read_index, read_summary, rows_at

_SAMPLED_ROWS = 1_000


def lacks_tool_results(folder: Path) -> bool:
    """Whether training rows call tools, and none answers from a result.

    Calls are looked for in a sample, so that large data without tools is not read again.
    """
    summary = read_summary(folder)
    if summary.kind != "chat" or summary.learn_from != "answers":
        return False
    index = read_index(folder, "train")
    sample = rows_at(folder, index[:: max(1, len(index) // _SAMPLED_ROWS)])
    has_calls = any(turn.get("tool_calls") for row in sample for turn in row.messages)
    return has_calls and not any(map(_answers_from_result, rows_at(folder, index)))


def _answers_from_result(row: Row) -> bool:
    return any(
        before["role"] == "tool" and turn["role"] == "assistant" and not turn.get("tool_calls")
        for before, turn in pairwise(row.messages)
    )
