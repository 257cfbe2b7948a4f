"""A tokenizer splits text as its tokenizer.json says, before an export and after it."""

import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaConfig, Qwen2Config

from fournee.training.tokenizer_files import read_tokenizer

TEXT = "12 pains,  12 miches\n\n12"


def publish(folder, config, named):
    """As SmolLM2 is: digits stand alone, which GPT-2's class does not know."""
    bpe = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.pre_tokenizer = byte_level
    trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], show_progress=False)
    bpe.train_from_iterator([TEXT], trainer)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level])
    bpe.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named}))
    config.save_pretrained(folder)
    return bpe.encode(TEXT).ids


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "GPT2TokenizerFast"])
def test_the_file_outranks_the_class_and_keeps_its_special_tokens(named, tmp_path):
    ids = publish(tmp_path, LlamaConfig(), named)
    assert AutoTokenizer.from_pretrained(tmp_path).encode(TEXT) != ids

    tokenizer = read_tokenizer(tmp_path)

    assert (tokenizer.encode(TEXT), tokenizer.eos_token) == (ids, "<|endoftext|>")
    for part in (tokenizer, LlamaConfig()):
        part.save_pretrained(tmp_path / "export")
    assert AutoTokenizer.from_pretrained(tmp_path / "export").encode(TEXT) == ids


def test_a_class_that_transformers_insists_on_is_kept(tmp_path):
    publish(tmp_path, Qwen2Config(), "GPT2Tokenizer")
    served = AutoTokenizer.from_pretrained(tmp_path)
    assert read_tokenizer(tmp_path).encode(TEXT) == served.encode(TEXT)
