import pytest

from fournee.training.data.tokens.bpe import train_bpe
from fournee.training.errors import UserError
from fournee.training.settings.data import TokenizerSettings
from tests.training.data.samples import gather, write


@pytest.fixture
def rows(tmp_path):
    documents = [{"text": f"[START]fournée numéro {n}, farine et levain"} for n in range(200)]
    held_out = write(tmp_path / "v.txt", "zygomatique " * 999)
    source = write(tmp_path / "a.jsonl", documents)
    gather(tmp_path / "rows", source, validation_source=str(held_out))
    return tmp_path / "rows"


def test_it_has_the_size_and_special_tokens_asked_for_and_spells_any_text(rows):
    settings = TokenizerSettings(vocab_size=300, special_tokens=["[START]"])
    tokenizer, text = train_bpe(rows, settings), "[START] 日本\r\n\t🥖  farine ."
    assert len(tokenizer) == 300
    assert tokenizer.tokenize("[START] farine") == ["[START]", "Ġfarine"]
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert train_bpe(rows, settings).get_vocab() == tokenizer.get_vocab()


def test_it_sees_no_held_out_text_and_no_more_than_the_amount_set(rows):
    whole = train_bpe(rows, TokenizerSettings(vocab_size=999))
    assert not any("zy" in token for token in whole.get_vocab())
    assert len(train_bpe(rows, TokenizerSettings(vocab_size=999, characters=10))) < 267 < len(whole)


def test_a_vocabulary_too_small_for_its_special_tokens_is_refused(rows):
    with pytest.raises(UserError, match="need 259"):
        train_bpe(rows, TokenizerSettings(vocab_size=258, special_tokens=["<a>", "<b>"]))
