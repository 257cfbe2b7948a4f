import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from fournee.training.data.tokens import bpe, words
from fournee.training.data.tokens.words import WordCache

PIECES = [*"    \n\n\t\r.'1sé語\u00a0\u0301\x1c", "pain", "'s", "<|end|>"]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
CUTS = {
    "gpt2": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "prefixed": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "gpt4": pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(bpe._PRE_TOKENIZER_PATTERN), "isolated"), BYTES]
    ),
}


def drawn(seed, count):
    draw = random.Random(seed)
    return ["".join(draw.choices(PIECES, k=draw.randint(0, 12))) for _ in range(count)]


def trained(cut):
    """Its merges join all the whitespace and punctuation that `cut` lets them."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.normalizer = cut, normalizers.NFC()
    options = {"initial_alphabet": BYTES.alphabet(), "special_tokens": ["<|end|>"]}
    trainer = trainers.BpeTrainer(vocab_size=900, show_progress=False, **options)
    backend.train_from_iterator(drawn(0, 2000), trainer)
    return backend


@pytest.mark.parametrize("name", CUTS)
def test_words_give_the_ids_of_the_whole_text_also_when_the_cache_is_emptied(name, monkeypatch):
    monkeypatch.setattr(words, "_MAX_WORDS", 900)
    backend = trained(CUTS[name])
    cache = WordCache.of(backend)
    for seed in range(1, 9):
        texts = drawn(seed, 300)
        assert [ids.tolist() for ids in cache.encode(texts)] == [
            backend.encode(text).ids for text in texts
        ]


def test_a_tokenizer_that_looks_beyond_the_word_gets_no_cache():
    assert WordCache.of(trained(BYTES)) is None
    for token in (AddedToken("<|turn|>", rstrip=True), AddedToken("two words")):
        backend = trained(CUTS["gpt2"])
        backend.add_tokens([token])
        assert WordCache.of(backend) is None


def test_no_position_is_guessed_in_text_that_the_tokenizer_changes():
    cache = WordCache.of(trained(CUTS["gpt2"]))
    changed, kept = "e\u0301 pain", "é pain"
    (ids,) = cache.encode([changed])
    assert cache.tokens_over(changed, ids, [(2, 7)]) is None
    assert cache.tokens_over(kept, ids, [(1, 6)]) == [slice(len(ids) - 1, len(ids))]
