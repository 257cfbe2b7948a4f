import torch
from transformers.integrations import moe

from fournee.training import Callback
from tests.engines import random_store
from tests.tiny import tiny_model
from tests.training.forward.references import assert_matches_reference


def test_experts_are_multiplied_in_the_precision_of_the_run(tmp_path, monkeypatch):
    multiply, dtypes = moe._grouped_mm, set()

    def noting(hidden, weight, offs):
        dtypes.add(weight.dtype)
        return multiply(hidden, weight, offs)

    class Watch(Callback):
        def on_train_start(self, run):
            monkeypatch.setattr(moe, "_grouped_mm", noting)

    model = tiny_model("qwen3_moe", num_experts=4, num_experts_per_tok=4, moe_intermediate_size=16)
    store = random_store(tmp_path)
    method = assert_matches_reference(model, store, None, 0.05, [Watch()], precision="bf16")
    assert (method.fallbacks, dtypes) == ([], {torch.bfloat16})
