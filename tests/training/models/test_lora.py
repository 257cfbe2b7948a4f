"""What LoRA trains in each kind of model, and that its export computes the same."""

import logging

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from fournee.training import FourneeError, Trainer, load_tokens
from fournee.training.models.loading import build_skeleton, open_model
from fournee.training.models.lora import targets_of
from fournee.training.sampling.sampler import generate
from tests.engines import random_store
from tests.tiny import VOCABULARY, tiny_tokenizer, write_chats
from tests.training.models.bases import (
    IDS,
    disturb,
    export,
    publish,
    tiny,
    trainable,
    trained_names,
)

ENDS = ["q_proj", "embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}


def grown_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<new>"]})
    return tokenizer


@pytest.mark.parametrize(
    ("family", "config", "lora", "grown"),
    [
        ("llama", {}, {"dora": True, "rslora": True}, True),
        ("llama", TIED, {}, True),
        ("llama", TIED, {"targets": ENDS}, False),
        ("llama", TIED, {"targets": ["lm_head"]}, False),
        ("llama", TIED, {"targets": ["lm_head"]}, True),
        ("llama", TIED, {"quantize": True, "dora": True}, True),
        ("gpt2", {}, {"quantize": True}, True),
        ("gpt_oss", {}, {}, False),
        ("falcon_h1", {}, {}, False),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_merged_model_gives_the_adapters_logits(family, config, lora, grown, tmp_path):
    if "quantize" in lora:
        pytest.importorskip("bitsandbytes")
    tokenizer = grown_tokenizer() if grown else tiny_tokenizer()
    ids = torch.cat([IDS, torch.tensor([[len(tokenizer) - 1, 5]])], 1)
    base = publish(tmp_path, family, **config)
    model, settings = trainable(base, tokenizer, lora={"rank": 2} | lora)
    expected = disturb(model).train()(ids).logits

    out = export(model, settings, tmp_path / "out", tokenizer)

    assert_close(AutoModelForCausalLM.from_pretrained(out)(ids).logits, expected, atol=1e-4, rtol=0)
    if "quantize" not in lora:  # plain peft loads an adapter onto the whole weights
        kept = AutoPeftModelForCausalLM.from_pretrained(out / "adapter")
        assert_close(kept(ids).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("quantize", [False, True])
def test_an_adapter_trains_on_the_fast_path_and_is_exported_alone(quantize, tmp_path):
    if quantize:
        pytest.importorskip("bitsandbytes")
    lora = {"rank": 4, "export": "adapter", "quantize": quantize}
    model, settings = trainable(publish(tmp_path), lora=lora)
    trainer = Trainer(model, random_store(tmp_path), steps=8, lr=2e-2, hardware={"device": "cpu"})
    summary = trainer.train()
    assert summary.method.fast_path, summary.method.padded_because
    assert summary.final_loss < trainer.history.steps[0].loss - 0.05
    expected = model(IDS).logits

    out = export(model, settings, tmp_path / "out")

    assert not (out / "model.safetensors").exists()
    tolerance = 0.15 if quantize else 1e-4  # it was trained on 4-bit weights
    assert_close(open_model(out, "cpu")(IDS).logits, expected, atol=tolerance, rtol=0)


def test_dora_and_rslora_reach_the_adapter(tmp_path):
    lora = {"rank": 4, "alpha": 8, "dora": True, "rslora": True}
    model, _ = trainable(publish(tmp_path), lora=lora)
    assert any("magnitude" in name for name in trained_names(model))
    assert model.get_base_model().model.layers[0].mlp.up_proj.scaling["default"] == 4


@pytest.mark.parametrize("targets", [["query"], ["q_proj", "k_proj", "o_proj"]])
def test_a_target_that_matches_nothing_is_an_error_that_lists_the_real_ones(targets, tmp_path):
    with pytest.raises(FourneeError, match=rf"{targets[0]}.*qkv_proj"):
        trainable(publish(tmp_path, "phi3"), lora={"targets": targets})


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "falcon_h1", "mamba", "gemma3"])
def test_every_default_target_gets_a_gradient(family, tmp_path):
    model, _ = trainable(publish(tmp_path, family), lora={"rank": 2})
    disturb(model)(IDS).logits.square().sum().backward()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert all(parameter.grad is not None and parameter.grad.any() for parameter in trained)
    has_experts = family in ("gpt_oss", "qwen3_moe")
    assert any(".experts." in name for name in trained_names(model)) == has_experts


@pytest.mark.parametrize(
    ("family", "lora", "frozen"),
    [
        ("gpt_oss", {"dropout": 0.1}, True),
        ("gpt_oss", {"targets": ["q_proj"]}, True),
        ("gpt_oss", {"targets": ["gate_up_proj", "down_proj"]}, False),
        ("qwen3_moe", {"targets": ["gate_proj", "up_proj", "down_proj"]}, False),
    ],
    ids=str,
)
def test_experts_are_adapted_or_named_as_left_out(family, lora, frozen, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        model, _ = trainable(publish(tmp_path, family), lora=lora)
    assert ("down_proj, gate_up_proj stay frozen" in caplog.text) == frozen
    assert any(".experts." in name for name in trained_names(model)) != frozen


def test_a_base_learns_to_stop_on_a_token_that_it_never_had(tmp_path):
    template = tiny_tokenizer().chat_template.replace("<|im_end|>", "<new>")
    tokenizer = grown_tokenizer()
    tokenizer.chat_template = template
    chats = write_chats(tmp_path / "chats.jsonl", rows=2)
    data = load_tokens(chats, tokenizer, cache=tmp_path, validation_size=0, test_size=0).train
    model, settings = trainable(publish(tmp_path, initializer_range=0.2), tokenizer, lora={})
    trainer = Trainer(model, data, steps=40, batch_size=2, lr=1e-2, hardware={"device": "cpu"})
    method = trainer.train().method
    assert method.fast_path, method.padded_because

    out = open_model(export(model, settings, tmp_path / "out", tokenizer), "cpu")

    prompts = [sample.ids[: sample.mask.argmax()].tolist() for sample in data]
    assert [answer.stopped for answer in generate(out, tokenizer, prompts, 40)] == [True, True]


@pytest.mark.parametrize("lora", [None, {}])
def test_a_new_stop_token_starts_as_likely_as_the_bases_own(lora, tmp_path):
    tokenizer = grown_tokenizer()
    tokenizer.eos_token = "<new>"
    model, _ = trainable(publish(tmp_path, eos_token_id=2), tokenizer, lora=lora)
    logits = model(IDS).logits
    assert_close(logits[..., tokenizer.eos_token_id], logits[..., 2])


@pytest.mark.parametrize(
    ("flaw", "tokens"), [("none", ()), ("empty", (2,)), ("twins", (1, 2)), ("other stop", (1, 2))]
)
def test_only_the_markers_that_the_base_never_learnt_are_trained(flaw, tokens, tmp_path):
    base = tiny("llama", eos_token_id=0 if flaw == "other stop" else 2)
    if flaw == "empty":
        base.get_input_embeddings().weight.data[2] = 1e-20
    if flaw == "twins":
        base.lm_head.weight.data[1] = base.lm_head.weight.data[2] + 1e-5
    model, _ = trainable(publish(tmp_path, base), lora={})
    assert targets_of(model).tokens == tokens


def test_a_token_added_into_a_spare_row_is_trained_and_a_skeleton_can_follow(tmp_path):
    tokenizer = grown_tokenizer()
    model, settings = trainable(publish(tmp_path, vocab_size=VOCABULARY + 8), tokenizer, lora={})
    assert targets_of(model).tokens == (VOCABULARY,)
    skeleton = build_skeleton(settings, len(tokenizer), 64, targets=targets_of(model))
    shapes = [{n: p.shape for n, p in each.named_parameters()} for each in (model, skeleton)]
    assert shapes[0] == shapes[1]


def test_evaluation_leaves_4_bit_weights_alone_on_a_cpu_with_bf16(
    tiny_model_folder, tmp_path, monkeypatch
):
    modules = pytest.importorskip("bitsandbytes.nn.modules")
    monkeypatch.setattr(modules, "has_avx512bf16", lambda: True)
    model, _ = trainable(str(tiny_model_folder), lora={"rank": 4, "quantize": True})
    packed = [weight for weight in model.parameters() if weight.dtype == torch.uint8]
    before = [weight.data.clone() for weight in packed]
    Trainer(model, random_store(tmp_path), steps=1, hardware={"device": "cpu"}).train()
    assert packed
    assert all(map(torch.equal, (weight.data for weight in packed), before))
