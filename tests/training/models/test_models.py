"""Building a model, and exporting it so that plain transformers gets what was trained."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fournee.training import FourneeError, Trainer, load_tokens, save
from fournee.training.models.loading import build_model
from fournee.training.settings.model import ModelSettings
from tests.engines import same_weights
from tests.tiny import tiny_model, tiny_tokenizer, write_chats

IDS = torch.arange(3, 23)[None]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def test_a_base_model_gets_a_template_and_its_export_stops(tmp_path):
    tokenizer = tiny_tokenizer(chat_template=None)
    tokenizer.eos_token = "<|endoftext|>"
    model, chats = tiny_model(eos_token_id=0), write_chats(tmp_path / "one.jsonl", rows=1)
    whole = {"validation_size": 0, "test_size": 0, "template": "chatml"}
    data = load_tokens(chats, tokenizer, cache=tmp_path / "cache", **whole).train
    Trainer(model, data, steps=60, batch_size=1, lr=1e-2, hardware={"device": "cpu"}).train()
    save(model, tokenizer, tmp_path / "out")

    ids, mask = data[0]
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    answer_starts = int(mask.argmax())
    question = exported.decode(ids[:answer_starts]).split("\n")[1].removesuffix("<|im_end|>")
    prompt = exported.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    assert prompt["input_ids"][0].tolist() == ids[:answer_starts].tolist()
    assert plain.generate(**prompt, max_new_tokens=60)[0, answer_starts:].tolist() == list(
        ids[mask]
    )


@pytest.mark.parametrize(
    "origin",
    [{"depth": 1}, {"family": "gpt2", "config": {"n_embd": 16, "n_layer": 1, "n_head": 2}}],
)
def test_a_new_model_follows_from_its_seed_and_needs_no_custom_code(origin, tokenizer, tmp_path):
    first, again, other = (
        build_model(ModelSettings(**origin), tokenizer, 32, seed) for seed in (1, 1, 2)
    )
    assert same_weights(first, again)
    assert not same_weights(first, other)
    save(first, tokenizer, tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=False)
    assert torch.equal(loaded(IDS).logits, first(IDS).logits)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "lama"}, "Did you mean llama"),
        ({"family": "llama", "config": {"hiden_size": 8}}, "Did you mean hidden_size"),
        ({"family": "llama", "config": {"hidden_size": 7}}, "does not make a valid llama"),
        ({"family": "t5"}, "not a causal language model"),
        ({"family": "bart"}, "it has an encoder"),
        ({"family": "bert"}, "is_decoder: true"),
        ({"family": "musicgen"}, "writes sound"),
        ({"family": "gpt2", "config": {"max_position_embeddings": 8}}, "data.max_length is 32"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused_with_the_cause(settings, message, tokenizer):
    with pytest.raises(FourneeError, match=message):
        build_model(ModelSettings(**settings), tokenizer, 32)
