"""How many rows are held out by default, and how many more a small data set needs."""

import math
from collections.abc import Sequence

import numpy as np

from ...settings.data import DataSettings
from ..shapes.advice import listed
from ..summary import SPLITS

DEFAULT_SHARE = 0.05
MAX_CHATS = 1_000
MAX_CHARACTERS = 5_000_000
MIN_TRAINING_ROWS = 2  # of each label; only the rows beyond these are held out
# Small data gets these rows, within these shares. Forty test rows give a 95% interval of about
# 0.1 either way; validation only has to choose a checkpoint and a temperature.
_SMALL_DATA = {"test": (40, 0.2), "validation": (30, 0.1)}
_MIN_TEST_ROWS = 6  # fewer give no interval


def default_rows(split: str, rows: float, rows_per_prompt: float = 1) -> float:
    """Of so many chats. A classifier's split also gets a row of each label."""
    wanted, max_share = _SMALL_DATA[split]
    if split == "test":  # an interval counts the rows of one prompt or image once
        wanted *= rows_per_prompt
    return min(MAX_CHATS, max(DEFAULT_SHARE * rows, min(wanted, max_share * rows)))


def count_prompts(index: np.ndarray) -> int:
    """Rows that share an image have one."""
    return len(np.unique(index["prompt"]))


def shortages(
    index: np.ndarray,
    labels: Sequence[str],
    classes: np.ndarray | None,
    settings: DataSettings,
    has_images: bool,
) -> list[str]:
    """What the default splits of these chats lack, and the rows that would fix it."""
    unit = "images" if has_images else "prompts"
    by_default = [
        split
        for split in ("validation", "test")
        if getattr(settings, f"{split}_size") is None and not getattr(settings, f"{split}_source")
    ]
    found, tested = [], count_prompts(index[index["split"] == SPLITS.index("test")])
    if "test" in by_default and tested < _MIN_TEST_ROWS:
        wanted, max_share = _SMALL_DATA["test"]
        least, useful = (math.ceil(rows / max_share) for rows in (_MIN_TEST_ROWS, wanted))
        found.append(
            f"With {count_prompts(index):,} different {unit}, only {tested} can be held out for "
            f"testing, which is too few to tell if the model is better. That needs {least} {unit}, "
            f"and a useful score about {useful}."
        )
    if classes is None or not by_default:
        return found
    held_out = [set(classes[index["split"] == SPLITS.index(s)].tolist()) for s in by_default]
    absent = (n for n in range(len(labels)) if not all(n in split for split in held_out))
    needed = MIN_TRAINING_ROWS + len(by_default)
    lacking = {n: needed - count_prompts(index[classes == n]) for n in absent}
    # Where an image has questions of several labels, a common label can be absent too.
    if rare := {n: count for n, count in lacking.items() if count > 0}:
        found.append(
            f"{len(rare):,} of the {len(labels):,} labels have too few rows to be in every "
            f"held-out split: {listed(labels[n] for n in rare)}. Each label needs {needed} rows "
            f"with different {unit}, so add at least {sum(rare.values()):,}."
        )
    return found
