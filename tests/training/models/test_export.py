"""An export is what was trained, in the class that it came in, or it is not written."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from fournee.training import FourneeError, load, save
from fournee.training.models import merging, weight_files
from fournee.training.models.layers import repeated_layers
from fournee.training.models.loading import build_model
from fournee.training.settings.model import ModelSettings
from tests.tiny import tiny_tokenizer
from tests.training.models.bases import IDS, TOKENIZER, disturb, export, publish, tiny, trainable


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("mistral3", None),
        ("gemma3", {"targets": ["q_proj"]}),
        ("gemma3", {"quantize": True}),
    ],
    ids=str,
)
def test_a_multimodal_model_keeps_its_class_its_towers_and_its_processor(family, lora, tmp_path):
    if lora and "quantize" in lora:
        pytest.importorskip("bitsandbytes")
    original = tiny(family)
    base = publish(tmp_path, original)
    Path(base, "preprocessor_config.json").write_text('{"size": 7}')
    model, settings = trainable(base, lora=lora)
    expected = disturb(model).train()(input_ids=IDS).logits

    out = export(model, settings, tmp_path / "out")

    loaded = type(original).from_pretrained(out)
    assert loaded.config.architectures == [type(original).__name__]
    assert_close(loaded(input_ids=IDS).logits, expected, atol=1e-4, rtol=0)
    changed = [n for n, p in original.named_parameters() if not p.equal(loaded.get_parameter(n))]
    assert changed
    assert all("language_model" in name or "lm_head" in name for name in changed)
    assert (out / "preprocessor_config.json").read_text() == '{"size": 7}'


def test_settings_reach_a_nested_text_config(tmp_path):
    settings = ModelSettings(
        name=publish(tmp_path, "gemma3"), config={"sliding_window": 3}, dropout=0.2
    )
    text = build_model(settings, TOKENIZER).config.text_config
    assert (text.sliding_window, text.attention_dropout) == (3, 0.2)


def test_a_vocabulary_that_cannot_grow_is_refused_with_the_way_out(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(FourneeError, match=r"cannot grow.*template: plain"):
        trainable(publish(tmp_path, "deepseek_v4"), tokenizer)


@pytest.mark.parametrize(
    ("shipped", "kept"),
    [
        ({"do_sample": False, "temperature": 0.7, "top_p": 0.8}, {"do_sample": False}),
        (
            {"temperature": 0.7, "do_sample": True, "length_penalty": 2.0, "pad_token_id": -1},
            {"do_sample": True, "temperature": 0.7},
        ),
    ],
)
def test_generation_settings_that_have_no_effect_are_dropped(shipped, kept, tmp_path):
    base = publish(tmp_path)
    Path(base, "generation_config.json").write_text(json.dumps(shipped))
    save(*load(base), tmp_path / "out")
    written = json.loads((tmp_path / "out/generation_config.json").read_text())
    del written["transformers_version"]
    assert written == kept | {"eos_token_id": 2, "pad_token_id": 0}


def test_the_router_loss_stays_on_for_training_and_is_off_in_the_export(tmp_path):
    model, tokenizer = load(publish(tmp_path, "mixtral", output_router_logits=True))
    save(model, tokenizer, tmp_path / "out")
    assert model.config.output_router_logits
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not exported.config.output_router_logits
    assert exported.generate(IDS, min_new_tokens=3, max_new_tokens=3).shape == (1, 23)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_merge_is_caught_and_nothing_is_written(dtype, tmp_path, monkeypatch):
    base = publish(tmp_path, tie_word_embeddings=True)

    def export_tied(folder):
        model, settings = trainable(base, dtype=dtype, lora={"targets": ["embed_tokens"]})
        return export(disturb(disturb(model)), settings, folder, dtype=dtype)

    assert (export_tied(tmp_path / "right") / "model.safetensors").exists()
    monkeypatch.setattr(merging, "_untie_adapted_embeddings", lambda model: None)
    with pytest.raises(FourneeError, match="Loaded again, the export has a loss of"):
        export_tied(tmp_path / "wrong")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "right"]


@pytest.mark.parametrize(
    ("family", "config", "lora"),
    [
        ("llama", {"tie_word_embeddings": True}, None),
        ("llama", {"tie_word_embeddings": True}, {"quantize": True}),
        ("qwen3_moe", {}, {}),
        ("gemma3", {}, {}),
    ],
    ids=str,
)
def test_a_model_is_written_a_layer_at_a_time(family, config, lora, tmp_path, monkeypatch):
    if lora:
        pytest.importorskip("bitsandbytes")
    model, settings = trainable(publish(tmp_path, family, **config), lora=lora)
    expected = disturb(model)(input_ids=IDS).logits
    layers, write, whole = repeated_layers(model), weight_files._Shards.write, []

    def counting(shards, *given):
        whole.append(sum(all(w.numel() for w in layer.parameters()) for layer in layers))
        write(shards, *given)

    monkeypatch.setattr(weight_files, "SHARD_BYTES", 1000)
    monkeypatch.setattr(weight_files._Shards, "write", counting)
    out = export(model, settings, tmp_path / "out")

    assert whole == list(range(len(layers), -1, -1))
    assert_close(load(out)[0](input_ids=IDS).logits, expected, atol=1e-4, rtol=0)
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == load_file(tmp_path / "base/model.safetensors").keys()
    assert set(index.values()) == {file.name for file in out.glob("*.safetensors")}


def test_an_adapter_that_needs_a_changed_config_is_not_exported_alone(tmp_path):
    base = publish(tmp_path, initializer_range=0.3)
    model, settings = trainable(base, config={"hidden_act": "tanh"}, lora={"export": "adapter"})
    with pytest.raises(FourneeError, match="export: merged"):
        export(model, settings, tmp_path / "out")


@pytest.mark.parametrize(("family", "warned"), [("qwen2", True), ("qwen3", False)])
def test_a_tokenizer_that_transformers_would_rebuild_is_told_of(family, warned, tmp_path, caplog):
    export(*trainable(publish(tmp_path, family)), tmp_path / "out")
    assert ("splits text in another way" in caplog.text) == warned


@pytest.mark.cuda
@pytest.mark.parametrize("lora", [None, {}])
def test_a_model_on_the_cpu_is_checked_on_the_gpu(lora, tmp_path):
    model, settings = trainable(publish(tmp_path), lora=lora)
    expected = disturb(model)(IDS).logits
    out = export(model, settings, tmp_path / "out", device=torch.device("cuda"))
    assert_close(AutoModelForCausalLM.from_pretrained(out)(IDS).logits, expected, atol=1e-4, rtol=0)
