"""How the data of two runs differ, which settings alone do not show: a file may have changed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..data.splits.rows import read_index
from ..data.store import TokenStore
from ..data.summary import SPLITS


@dataclass(frozen=True)
class PreparedData:
    name: str
    rows: Path
    tokens: Path


def data_differences(first: PreparedData, second: PreparedData) -> Iterator[str]:
    """A sentence for each difference."""
    for data in (first, second):
        if not (data.rows.is_dir() and data.tokens.is_dir()):
            advice = "" if "@" in data.name else f" `fournee run {data.name}` restores it."
            yield f"The data of {data.name} is not here, so it is not compared.{advice}"
            return
    for split in SPLITS:
        ours, theirs = (read_index(data.rows, split)["content"] for data in (first, second))
        only_ours, only_theirs = (~np.isin(ours, theirs)).sum(), (~np.isin(theirs, ours)).sum()
        a, b = (TokenStore(data.tokens / split) for data in (first, second))
        if only_ours or only_theirs:
            yield (
                f"The {split} rows differ: {len(ours) - only_ours:,} are shared, {only_ours:,} are "
                f"only in {first.name}, and {only_theirs:,} only in {second.name}."
            )
        elif a.digest != b.digest:
            yield (
                f"The {split} rows are the same, but their tokens or their order differ: "
                f"{first.name} has {a.lengths.sum():,} tokens and learns {a.supervised.sum():,}, "
                f"and {second.name} has {b.lengths.sum():,} and learns {b.supervised.sum():,}."
            )
    for tested, trained in ((first, second), (second, first)):
        prompts = read_index(tested.rows, "test")["prompt"]
        unseen = prompts[~np.isin(prompts, read_index(tested.rows, "train")["prompt"])]
        if seen := np.isin(unseen, read_index(trained.rows, "train")["prompt"]).sum():
            yield f"{trained.name} was trained on {seen:,} of {tested.name}'s test prompts."
