"""No code is fetched from the Hub, whichever library asks for it."""

import json
import os
import shutil

import kernels
import pytest
from transformers import AutoModelForCausalLM

from fournee.training import load
from fournee.training.forward.language_model import LanguageModelWithLoss
from tests.hub_server import hub_in_use


def test_a_pretrained_model_is_loaded_without_hub_kernels(tiny_model_folder):
    assert not load(tiny_model_folder)[0].use_kernels


def test_a_model_that_was_loaded_with_them_gives_them_up(tiny_model_folder, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.delenv("USE_HUB_KERNELS")
        model = AutoModelForCausalLM.from_pretrained(tiny_model_folder)
    assert model.use_kernels
    LanguageModelWithLoss(model).train()
    assert not model.use_kernels and os.environ["USE_HUB_KERNELS"] == "0"


@pytest.mark.parametrize("attention", ["kernels-community/flash-attn2", "flash_attention_2"])
def test_config_json_cannot_name_a_kernel(attention, tiny_model_folder, tmp_path):
    path = shutil.copytree(tiny_model_folder, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"attn_implementation": attention}))
    assert load(path.parent)[0].config._attn_implementation == "sdpa"


def test_any_other_request_for_a_kernel_is_refused_until_the_switch_is_set(monkeypatch):
    with hub_in_use(monkeypatch) as hub:
        with pytest.raises(ImportError, match=r"kernels-community/relu .* USE_HUB_KERNELS=1"):
            kernels.get_kernel("kernels-community/relu", version=1)
        assert not hub.requests
        monkeypatch.setenv("USE_HUB_KERNELS", "1")
        with pytest.raises(ValueError, match="publisher"):  # whom this Hub does not know
            kernels.get_kernel("kernels-community/relu", version=1)
        assert hub.requests
