"""Finds a loop in an answer: one phrase three times running, word for word or nearly."""

import re
from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import pairwise

_REPEATS = 3
_LOOP_TOKENS = 16  # healthy text may end on a short run, such as 000 or an ellipsis

_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese have no spaces
_SHORTEST_PHRASE = 4  # words
# The more often a phrase comes, the less alike its returns need be.
_LIKENESS_BY_REPEATS = {_REPEATS: 0.8, 6: 0.7}


def ends_in_loop(ids: list[int]) -> bool:
    """Token for token, so that it also finds a loop with no words in it."""
    for period in range(1, len(ids) // _REPEATS + 1):
        length = max(period * _REPEATS, _LOOP_TOKENS)
        tail = ids[-length:]
        if len(tail) == length and tail[period:] == tail[:-period]:
            return True
    return False


def repeats_itself(text: str) -> bool:
    """Whatever the letter case and punctuation.

    Healthy lists and code have lines that are much alike. So phrases that vary are a loop only
    where the text never gets out of them, or where they are half of it.
    """
    words = _WORD.findall(text.casefold())

    def is_loop(cuts: list[int], likeness: float) -> bool:
        start, end = cuts[0], cuts[-1]
        takes_over = 2 * end - cuts[-2] > len(words) or 2 * (end - start) >= len(words)
        phrases = (words[first:last] for first, last in pairwise(cuts))
        return all(_are_alike(*pair, likeness if takes_over else 1) for pair in pairwise(phrases))

    return any(
        is_loop(cuts[first : first + repeats + 1], likeness)
        for cuts in _cuts(words)
        for repeats, likeness in _LIKENESS_BY_REPEATS.items()
        for first in range(len(cuts) - repeats)
    )


def _cuts(words: list[str]) -> Iterator[list[int]]:
    """For each pair of words that recurs: where each phrase starts with it, and the last ends."""
    offsets: dict[tuple[str, str], list[int]] = defaultdict(list)
    for offset, pair in enumerate(pairwise(words)):
        if not offsets[pair] or offset - offsets[pair][-1] >= _SHORTEST_PHRASE:
            offsets[pair].append(offset)
    for starts in offsets.values():
        if len(starts) >= _REPEATS:
            yield [*starts, 2 * starts[-1] - starts[-2]]


def _are_alike(one: list[str], other: list[str], likeness: float) -> bool:
    matcher = SequenceMatcher(None, one, other, autojunk=False)
    return matcher.quick_ratio() >= likeness and matcher.ratio() >= likeness
