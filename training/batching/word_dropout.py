"""Word dropout: a classifier's rows come again with words left out.

A model that has fitted a row by one of its words learns nothing more from that row. Without that
word, it has to learn the others.
"""

from functools import cache, cached_property
from itertools import pairwise, starmap
from os.path import commonprefix
from typing import Any

import numpy as np

from ..data.store import TokenStore
from ..sample import Sample
from .examples import Chats

_COMPARED_PROMPTS = 256


class ChatsWithWordDropout(Chats):
    """Each row has one question and one answer. The first epoch has them whole, so `sizes` are the
    largest that they come in. What is left out follows from the seed, the epoch and the row."""

    def __init__(self, store: TokenStore, tokenizer: Any, rate: float, seed: int) -> None:
        super().__init__(store)
        self.rate, self.seed = rate, seed
        self._tokenizer = tokenizer
        self._special = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._first_character = cache(self._decode_first_character)

    def get(self, index: int, epoch: int = 0) -> Sample:
        place = int(self.good[index])
        sample = self.store[place]
        if not epoch:
            return sample
        words = self._words(self.store.prompt(place).tolist())
        draws = np.random.RandomState([self.seed % 2**32, epoch, index, 3]).rand(len(words))
        kept = np.ones(len(sample.ids), bool)
        for word, draw in zip(words, draws, strict=True):
            kept[word] = draw >= self.rate
        return Sample(sample.ids[kept], sample.mask[kept])

    def _words(self, prompt: list[int]) -> list[slice]:
        """Those that may be left out: after a space, in the last turn, and outside what all prompts
        share. So the first word of each line stays."""
        before, after = self._shared
        stop = len(prompt) - after
        start = max([before, *(at + 1 for at in range(stop) if prompt[at] in self._special)])
        breaks = [at for at in range(start, stop) if self._first_character(prompt[at]).isspace()]
        pieces = starmap(slice, pairwise([*breaks, stop]))
        return [piece for piece in pieces if self._first_character(prompt[piece.start]) == " "]

    @cached_property
    def _shared(self) -> tuple[int, int]:
        """How many tokens all prompts begin and end with: the template, and any instruction."""
        places = self.good[:: -(-len(self.good) // _COMPARED_PROMPTS)]
        prompts = [self.store.prompt(int(place)).tolist() for place in places]
        backwards = [prompt[::-1] for prompt in prompts]
        return len(commonprefix(prompts)), len(commonprefix(backwards))  # noqa: RUF071

    def _decode_first_character(self, token: int) -> str:
        """After another token, since some tokenizers drop the space that a text begins with."""
        alone, twice = self._tokenizer.batch_decode([[token], [token, token]])
        return twice.removeprefix(alone)[:1]
