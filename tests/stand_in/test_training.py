"""Training on the CUDA path, with the compiler off."""

import gc
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from fournee.training import Callback, FourneeError, load
from fournee.training.selftest.random_runs import random_chats, store_of
from tests.stand_in.runs import FLASH, GRPO, pretrained, tokens, train
from tests.tiny import tiny_model

ON_DATA = {"teacher": "llama", "distill": {"answers": "data"}}
OBJECTIVES = {
    "sft": ("answers", {"neftune": 5}),
    **{name: ("pairs", {"objective": name}) for name in ("dpo", "ipo", "simpo", "orpo", "kto")},
    "grpo": ("prompts", GRPO | {"grpo": {"kl_weight": 0.1}}),
    "distill": ("prompts", {"teacher": "llama", "sampling": {"max_new_tokens": 6}}),
    "distill on data": ("answers", ON_DATA),
}


def assert_fast_and_steady(run):
    assert (run.method.attention, run.method.fallbacks, run.history.events) == (FLASH, [], [])
    assert all(step.applied for step in run.history.steps)
    assert run.meter.held[-1] == pytest.approx(run.meter.held[-2], abs=2**16)


def test_a_published_model_trains_offline_with_one_wait_a_step(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--baker--tiny", "a" * 40
    shutil.copytree("llama", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert constants.HF_HUB_OFFLINE

    run = train(load("baker/tiny")[0])
    assert_fast_and_steady(run)
    last = run.meter.steps[-1]
    assert (run.method.precision, last.waits, last.fp32_products) == ("bf16", 1, 0)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_takes_the_fast_path(name):
    learn_from, settings = OBJECTIVES[name]
    assert_fast_and_steady(train(pretrained(), tokens(learn_from), **settings))


@pytest.mark.parametrize("optimizer", ["adamw-8bit", "muon", "sgd"])
def test_every_optimizer_steps(optimizer):
    assert_fast_and_steady(train(pretrained(), optimizer=optimizer))


def test_lora_holds_less_than_all_weights_and_qlora_less_again():
    held = []
    for lora in (None, {"rank": 4}, {"rank": 4, "quantize": True}):
        run = train(pretrained(lora=lora))
        assert_fast_and_steady(run)
        held.append(
            sum(weight.nbytes for weight in run.engine.model.parameters() if weight.is_cuda)
        )
        assert run.meter.steps[-1].waits == 1
    assert held[0] > 1.8 * held[1] > 3.6 * held[2]


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_experts_train(lora):
    run = train(pretrained("qwen3_moe", lora=lora))
    assert_fast_and_steady(run)
    last = run.meter.steps[-1]
    assert last.fp32_products == 0
    if torch.cuda.get_device_capability() >= (9, 0):  # torch has no grouped kernel before that
        assert last.waits == 1


def test_pure_bf16_holds_half_as_much_and_waits_once():
    mixed = train(pretrained()).meter.held[-1] - (idle := memory_at_rest())
    run = train(pretrained(), precision="pure-bf16")
    assert_fast_and_steady(run)
    assert run.meter.held[-1] - idle == pytest.approx(mixed / 2, rel=0.05)
    assert run.meter.steps[-1].waits == 1


def test_each_level_of_recomputation_takes_less_and_adds_no_wait(tmp_path):
    store, peaks = store_of(random_chats([40_000], vocabulary=320), tmp_path), []
    for level in ("on", "tiled", "offload"):
        memory_at_rest()
        torch.cuda.reset_peak_memory_stats()
        model = tiny_model(hidden_size=256, intermediate_size=2048, num_hidden_layers=4)
        data, hardware = (
            SimpleNamespace(train=store, validation=None),
            {"activation_checkpointing": level},
        )
        run = train(model, data, hardware=hardware, steps=2, batch_size=1)
        assert (run.method.fallbacks, run.meter.steps[-1].waits) == ([], 1)
        peaks.append(torch.cuda.max_memory_allocated())
        del run, model
    assert peaks[0] > 1.2 * peaks[1] > 1.3 * peaks[2]


def memory_at_rest():
    gc.collect()
    return torch.cuda.memory_allocated()


def test_a_soft_cap_passes_over_the_flash_kernel():
    method = train(pretrained("gemma2")).method
    assert method.attention == "per-sample SDPA" and "soft-cap" in method.fallbacks[0]


def test_weights_in_fp8_need_no_kernel_from_the_hub(tmp_path):
    path = shutil.copytree("llama", tmp_path / "model") / "config.json"
    packing = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | packing))
    assert_fast_and_steady(train(pretrained(str(path.parent))))


class Neighbour(Callback):
    """Takes all of the card but `spare` bytes, as the second step starts."""

    def __init__(self, spare):
        self.spare = spare

    def on_step_start(self, step):
        if step == 2:
            torch.cuda.empty_cache()
            size = torch.cuda.mem_get_info()[0] - self.spare
            self.taken = torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.fixture
def neighbour():
    yield (neighbour := Neighbour(100 * 2**20))
    neighbour.taken = None
    torch.cuda.empty_cache()


def test_a_step_that_runs_out_of_memory_is_cut_finer(neighbour):
    run = train(pretrained(), batch_size=400, steps=4, callbacks=[neighbour])
    assert {(event.step, event.kind) for event in run.history.events} == {(2, "out_of_memory")}
    assert run.meter.steps[-1].launches > 1.5 * run.meter.steps[0].launches
    assert run.meter.held[-1] - neighbour.taken.nbytes == pytest.approx(run.meter.held[0], rel=0.05)


def test_weights_that_do_not_fit_get_advice(monkeypatch):
    model = tiny_model()
    model.spare = torch.nn.Parameter(torch.empty(2**28))
    torch.cuda.empty_cache()
    monkeypatch.setenv("STAND_IN_MIB", "1024")
    with pytest.raises(FourneeError, match=r"does not hold the model's weights.*model\.lora"):
        train(model)
