"""Rewards the right sum."""

from typing import Any


def reward(answer: str, row: dict[str, Any]) -> float:
    return float(answer.strip() == str(row["sum"]))
