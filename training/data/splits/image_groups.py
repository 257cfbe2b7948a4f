"""Rows that share an image belong to one split, also through a chain of other images."""

from pathlib import Path

import numpy as np

from .rows import rows_at


def grouped_by_image(folder: Path, index: np.ndarray) -> np.ndarray:
    """`index`, in which a row with images has the lowest key of its group as its prompt's hash."""
    parents: dict[int, int] = {}

    def root(key: int) -> int:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = key = parents[parent]
        return key

    index, has_images = index.copy(), np.zeros(len(index), bool)
    for number, row in enumerate(rows_at(folder, index)):
        if roots := {root(int(key, 16)) for key in row.images}:
            parents |= dict.fromkeys(roots, min(roots))
            index["prompt"][number], has_images[number] = min(roots), True
    index["prompt"][has_images] = [root(key) for key in index["prompt"][has_images].tolist()]
    return index
