"""Rewards an answer that names the right number, and no other."""

import re
from typing import Any


def right_count(answer: str, row: dict[str, Any]) -> float:
    return float(re.findall(r"\d+", answer) == [str(row["count"])])
