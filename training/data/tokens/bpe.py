"""Trains a byte-level BPE tokenizer on the training split."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from ...display.progress import Progress
from ...errors import UserError
from ...settings.data import LARGEST_DEFAULT_VOCABULARY, TokenizerSettings
from ..splits.rows import read_index, rows_at
from ..templates.special_tokens import any_of

log = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"
# GPT-4's pattern with numbers in twos, not threes: a small vocabulary cannot spare 1,000 tokens.
_PRE_TOKENIZER_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)
_CHUNK_CHARACTERS = 10_000  # the trainer buffers 256 chunks


def default_vocabulary(characters: int) -> int:
    """About one token for 500 characters of corpus, so that the model sees each often enough."""
    size = 2 ** round(math.log2(max(characters / 500, 1024)))
    return min(size, LARGEST_DEFAULT_VOCABULARY)


def train_bpe(rows: Path, settings: TokenizerSettings) -> Any:
    """Rows are drawn from all over the split, and held-out text is never seen."""
    from transformers import PreTrainedTokenizerFast

    index = read_index(rows, "train")
    index = index[np.argsort(index["content"], kind="stable")]
    sizes = (index["stop"] - index["start"]).astype(np.int64)
    chosen = np.sort(index[np.cumsum(sizes) - sizes < settings.characters], order="offset")
    characters = min(settings.characters, int(sizes.sum()))
    special = list(dict.fromkeys([END_OF_TEXT, *settings.special_tokens]))
    size = settings.vocab_size or default_vocabulary(characters) + len(special) // 256 * 256
    if size < 256 + len(special):
        raise UserError(
            f"tokenizer.vocab_size is {size}, but the 256 bytes and the special tokens need "
            f"{256 + len(special)}. Raise it."
        )
    bpe: Any = Tokenizer(models.BPE())
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(_PRE_TOKENIZER_PATTERN), "isolated")
    bpe.pre_tokenizer, bpe.decoder = (
        pre_tokenizers.Sequence([words, bytewise]),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(_texts(rows, chosen, characters, special), trainer)
    if (reached := bpe.get_vocab_size()) < size:
        log.warning("The text yields a vocabulary of only %s tokens, not %s.", reached, size)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        extra_special_tokens=special[1:],
    )


def _texts(rows: Path, entries: np.ndarray, characters: int, special: list[str]) -> Iterator[str]:
    """Special tokens are cut out, or their spellings would take up merges."""
    token = any_of(special)
    with Progress("Training the tokenizer", characters, "characters") as progress:
        for row in rows_at(rows, entries):
            for whole in [turn["content"] for turn in row.messages] or [row.text]:
                text = whole[: int(characters - progress.done)]
                for part in token.split(text):
                    yield from (
                        part[at : at + _CHUNK_CHARACTERS]
                        for at in range(0, len(part), _CHUNK_CHARACTERS)
                    )
                progress.advance(len(text))
