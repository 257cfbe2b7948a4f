import json

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoTokenizer

from fournee.training.models.export import save
from fournee.training.models.portable import make_portable, respelled
from tests.tiny import tiny_model, tiny_tokenizer

BASE = {"rope_type": "default", "rope_theta": 100_000.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
BY_LAYER = {
    "full_attention": BASE | {"rope_type": "linear", "factor": 8.0},
    "sliding_attention": BASE | {"rope_theta": 500.0},
}


def read(path):
    return json.loads(path.read_bytes())


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", BASE),
        ("llama", BASE | LLAMA3),
        ("gpt_neox", BASE | {"partial_rotary_factor": 0.5}),
        ("gemma3_text", BY_LAYER),
    ],
)
def test_the_old_spellings_alone_say_what_the_new_ones_do(tmp_path, family, rope):
    config = AutoConfig.for_model(family, rope_parameters=rope, dtype="bfloat16")
    config.save_pretrained(tmp_path)
    make_portable(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters == config.rope_parameters
    written = read(tmp_path / "config.json")
    del written["rope_parameters"], written["dtype"]
    (tmp_path / "config.json").write_text(json.dumps(written))
    old = AutoConfig.from_pretrained(tmp_path)
    assert (old.rope_parameters, old.dtype) == (config.rope_parameters, config.dtype)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_an_export_has_its_tokenizer_in_both_spellings(tmp_path, adds_bos):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<oven>"], "bos_token": "<|endoftext|>"})
    if adds_bos:
        opening = TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
        tokenizer.backend_tokenizer.post_processor = opening
    save(tiny_model(), tokenizer, tmp_path)
    written = read(tmp_path / "tokenizer_config.json")
    assert written["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert written["additional_special_tokens"] == ["<oven>"]
    assert "extra_special_tokens" not in written
    assert written["chat_template"] == tokenizer.chat_template
    assert written["add_bos_token"] is adds_bos
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded("pain <oven>") == tokenizer("pain <oven>")
    assert loaded.all_special_tokens == tokenizer.all_special_tokens
    assert respelled(tmp_path) == {}
