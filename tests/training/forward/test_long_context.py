"""Tiles and offloaded activations give the plain gradients, or are given up before training."""

import pytest
import torch
from torch.testing import assert_close

from fournee.training import Callback, Trainer
from fournee.training.forward import long_context
from tests.engines import random_store, reference_loss
from tests.training.forward.references import assert_matches_reference, lively
from tests.training.models.bases import disturb, publish, tiny, trainable


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr("fournee.training.forward.model.TILE_TOKENS", 16)
    monkeypatch.setattr(long_context, "_PINNED_BLOCK_BYTES", 1000)


class Widest(Callback):
    """The most tokens that a feed-forward block takes at once in training."""

    def on_train_start(self, run):
        self.tokens = 0
        up = next(m for name, m in run.model.named_modules() if name.endswith(("up_proj", "c_fc")))
        up.register_forward_hook(self.note)

    def note(self, module, inputs, output):
        self.tokens = max(self.tokens, output.shape[-2])


@pytest.mark.parametrize(
    ("family", "level", "packed"),
    [
        ("llama", "tiled", True),
        ("llama", "offload", True),
        ("gemma2", "offload", True),
        ("gpt2", "offload", False),
    ],
)
def test_a_step_has_the_plain_gradients(family, level, packed, tmp_path):
    hardware, widest = {"activation_checkpointing": level, "fast_path": packed}, Widest()
    store = random_store(tmp_path)
    method = assert_matches_reference(lively(family), store, hardware, callbacks=[widest])
    assert (method.fallbacks, widest.tokens) == ([], 16)


@pytest.mark.parametrize("lora", [{}, {"quantize": True}], ids=["lora", "qlora"])
def test_an_adapter_has_the_plain_gradients(lora, tmp_path):
    if lora:
        pytest.importorskip("bitsandbytes")
    model = disturb(trainable(publish(tmp_path), lora=lora)[0])
    hardware = {"activation_checkpointing": "offload"}
    assert assert_matches_reference(model, random_store(tmp_path), hardware).fallbacks == []


def test_experts_have_the_plain_gradients(tmp_path):
    hardware = {"activation_checkpointing": "offload"}
    method = assert_matches_reference(tiny("qwen3_moe"), random_store(tmp_path), hardware)
    assert method.fallbacks == []


def test_a_block_that_mixes_tokens_is_not_tiled(tmp_path):
    model = lively()
    block = model.model.layers[0].mlp
    block.down_proj.register_forward_hook(lambda _, __, output: output.cumsum(-2))
    hardware = {"activation_checkpointing": "offload", "fast_path": False}
    method = assert_matches_reference(model, random_store(tmp_path), hardware)
    assert [fallback.split(":")[0] for fallback in method.fallbacks] == [
        "Long samples are not computed in tiles"
    ]


def test_a_sample_that_runs_out_of_memory_takes_tiles_by_itself(tmp_path, monkeypatch):
    def allocate(module, inputs):
        if armed and torch.is_grad_enabled() and inputs[0].shape[-2] > 16:
            raise torch.OutOfMemoryError

    monkeypatch.setattr("fournee.training.loop.engine.MIN_LONG_TOKENS", 20)
    model, store, armed = lively(), random_store(tmp_path, rows=1), False
    expected = reference_loss(model, store).item()
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(allocate)
    trainer, armed = Trainer(model, store, steps=1, batch_size=1), True
    assert_close(trainer.train().final_loss, expected, rtol=1e-5, atol=0)
    assert trainer.history.events[-1].message.endswith("in tiles for longer samples.")
