"""The late stages test the model that users serve, in no more memory than training took."""

from types import SimpleNamespace

import pytest
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from fournee.tasks.evaluation import models
from fournee.training.exporting.folder import merge_into, served_folder
from fournee.training.settings.experiment import Experiment
from tests.training.models.bases import IDS, TOKENIZER, disturb, export, publish, trainable

pytest.importorskip("bitsandbytes")


def qlora_run(folder, **lora):
    """Its job, its export, and the logits of the model that was trained."""
    model, settings = trainable(publish(folder), lora={"quantize": True, **lora})
    expected = disturb(model)(IDS).logits
    experiment = Experiment(model=settings, data={"source": "a"}, hardware={"device": "cpu"})
    return SimpleNamespace(settings=experiment), export(model, settings, folder / "out"), expected


def is_four_bit(model):
    return any(hasattr(weight, "quant_state") for weight in model.parameters())


@pytest.mark.parametrize("fits", [True, False])
def test_merged_files_are_used_if_they_fit_and_else_the_equal_adapter(fits, tmp_path, monkeypatch):
    job, out, expected = qlora_run(tmp_path)
    monkeypatch.setattr(models, "machine_memory", lambda: 2**30 if fits else 1000)
    model, base = models.exported_model(job, out), models.base_model(job, TOKENIZER)
    assert is_four_bit(model) == is_four_bit(base) == (not fits)
    assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)


def test_an_adapter_alone_is_tested_and_served_on_the_base_that_it_was_trained_on(tmp_path):
    job, out, expected = qlora_run(tmp_path, export="adapter")
    model = models.exported_model(job, out)
    assert is_four_bit(model)
    assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)
    with served_folder(out, {}, tmp_path) as served:
        merge_into(served, quantized=True)
        merged = AutoModelForCausalLM.from_pretrained(served)
        assert_close(merged(IDS).logits, expected, atol=1e-4, rtol=0)
