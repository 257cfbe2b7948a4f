"""Deduplicates rows and holds some out, by their hashes, with no prompt on two sides."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...errors import UserError
from ...settings.data import DataSettings
from ..store import Kind
from ..summary import SPLITS
from .sizes import (
    DEFAULT_SHARE,
    MAX_CHARACTERS,
    MAX_CHATS,
    MIN_TRAINING_ROWS,
    count_prompts,
    default_rows,
)

_SHORTEST_TO_CUT = 1_000

TextOf = Callable[[np.ndarray], str]
"""Reads the document of a one-entry index."""


class Deduplicated(NamedTuple):
    entries: np.ndarray
    dropped: Counter[str]
    shared_prompts: dict[str, int]


def deduplicate(index: np.ndarray, settings: DataSettings) -> Deduplicated:
    """Drop repeated rows, and those whose prompt a held-out source has too."""
    dropped, shared = Counter[str](), {}
    if settings.deduplicate:
        _, firsts = np.unique(index["content"] + index["split"], return_index=True)
        dropped["duplicate"] = len(index) - len(firsts)
        index = index[np.sort(firsts)]
    for split in ("test", "validation"):
        if getattr(settings, f"{split}_source"):
            own = index["split"] == SPLITS.index(split)
            clashes = ~own & np.isin(index["prompt"], index["prompt"][own])
            shared[split] = int(np.isin(index["prompt"][own], index["prompt"][clashes]).sum())
            dropped[f"prompt is in the {split} source too"] = int(clashes.sum())
            index = index[~clashes]
    return Deduplicated(index, +dropped, shared)


def split_rows(
    index: np.ndarray,
    settings: DataSettings,
    kind: Kind,
    text_of: TextOf,
    classes: np.ndarray | None,
    plain_split: bool,
) -> np.ndarray:
    """Rows come in the split that their source feeds, and leave in the one that they belong to.

    With each row's class in `classes`, the splits are stratified.
    """
    total = amounts(index[index["split"] == 0], kind).sum()
    prompts = count_prompts(index[index["split"] == 0]) if kind == "chat" else 0
    for split in ("test", "validation"):
        size = getattr(settings, f"{split}_size")
        if size == 0 or getattr(settings, f"{split}_source") or not total:
            continue
        count = int(size or 0)  # 0 for a share
        if count and count >= (left := np.count_nonzero(index["split"] == 0)):
            raise UserError(
                f"data.{split}_size is {count} rows, of {left} that are left. "
                "Lower it, or give a share such as 0.05."
            )
        if size is not None:
            share = size * total
        elif kind == "text" or plain_split:
            share = min(MAX_CHARACTERS if kind == "text" else MAX_CHATS, DEFAULT_SHARE * total)
        else:
            share = default_rows(split, total, total / prompts)
        target, number, seed = (
            count or max(1, round(share)),
            SPLITS.index(split),
            settings.split_seed,
        )
        if classes is None:
            index = _hold_out(index, number, target, "chat" if count else kind, seed, text_of)
        else:
            index["split"][_stratified(index, classes, target, seed, size is None)] = number
    return index


def amounts(index: np.ndarray, kind: Kind) -> np.ndarray:
    """What each row counts for in a share: one, or its characters for plain text."""
    return (index["stop"] - index["start"]).astype(float) if kind == "text" else np.ones(len(index))


def _hold_out(
    index: np.ndarray, split: int, target: int, unit: Kind, seed: int, text_of: TextOf
) -> np.ndarray:
    """Move about `target` of the training data to `split`, in whole groups of one prompt.

    Groups are taken in the order of their hashes, so adding rows leaves most where they were.
    """
    free = np.flatnonzero(index["split"] == 0)
    _, group_of = np.unique(_scrambled(index["prompt"][free], seed), return_inverse=True)
    sizes = np.bincount(group_of, amounts(index[free], unit))
    can_cut = (sizes >= _SHORTEST_TO_CUT) & (unit == "text")
    order = np.flatnonzero((sizes <= target) | can_cut)
    order = order if len(order) else np.argmin(sizes, keepdims=True)
    before = np.cumsum(sizes[order]) - sizes[order]
    chosen = order[before < target]
    last = chosen[-1]
    must_cut = can_cut[last] and sizes[last] > target
    whole = chosen[:-1] if must_cut or len(chosen) == len(sizes) else chosen
    index["split"][free[np.isin(group_of, whole)]] = split
    if not must_cut:
        return index
    copies = free[group_of == last]
    wanted = max(1, int(target - before[len(chosen) - 1]) // len(copies))
    cut = index["start"][copies] + _boundary(text_of(index[copies[:1]]), wanted)
    tails = index[copies]
    tails["start"], tails["split"] = cut, split
    index["stop"][copies] = cut
    return np.concatenate([index, tails])


def _stratified(
    index: np.ndarray, classes: np.ndarray, target: int, seed: int, is_default: bool
) -> np.ndarray:
    """The positions of about `target` training rows, in whole groups of one prompt: a group of
    each class first, and then each class in its share.

    A default split grows to hold every class, and takes none's last training rows. A size that
    the user gave takes those only when no others are left.
    """
    free = np.flatnonzero(index["split"] == 0)
    _, firsts, group_of, sizes = np.unique(
        _scrambled(index["prompt"][free], seed),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    class_of = classes[free[firsts]]
    counts, by_class = np.bincount(class_of), np.lexsort((sizes > target, class_of))
    rank = np.empty(len(sizes), int)  # within its class, in the order of the hashes
    rank[by_class] = np.arange(len(sizes)) - (np.cumsum(counts) - counts)[class_of[by_class]]
    is_spare = rank < counts[class_of] - MIN_TRAINING_ROWS
    turn = np.where(rank == 0, 0, (rank + 0.5) / counts[class_of])
    order = np.lexsort((turn, ~is_spare))[: max(len(sizes) - 1, 0)]
    chosen = np.cumsum(sizes[order]) - sizes[order] < target
    if is_default and is_spare.any():
        chosen = (chosen | (rank[order] == 0)) & is_spare[order]
    return free[np.isin(group_of, order[chosen])]


def _boundary(text: str, tail: int) -> int:
    """Where the last `tail` characters start, moved back to a paragraph, a line or a word."""
    at = len(text) - tail
    for gap in ("\n\n", "\n", " "):
        if (found := text.rfind(gap, max(0, at - max(50, tail // 10)), at)) >= 0:
            return found + len(gap)
    return at


def _scrambled(hashes: np.ndarray, seed: int) -> np.ndarray:
    """One-to-one, so that groups stay apart: the last steps of SplitMix64."""
    mixed = hashes + np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
