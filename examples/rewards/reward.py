"""Rewards a short answer."""

from typing import Any


def brief(answer: str, row: dict[str, Any]) -> float:
    return 1 / len(answer.split()) if answer.strip() else 0.0
