from dataclasses import replace

import pytest
import torch

from fournee.training.errors import UserError
from fournee.training.models.loading import build_trainable
from fournee.training.models.shape import ModelShape, shape_of
from fournee.training.planning.devices import GPUS, Devices, detect_devices, find_gpu, peak_flops
from fournee.training.planning.memory_estimate import activation_bytes, estimate_memory
from fournee.training.planning.placement import Workload, choose, place
from fournee.training.records import Placement
from fournee.training.settings.hardware import HardwareSettings, Recompute
from fournee.training.settings.model import LoraSettings, ModelSettings
from fournee.training.settings.train import TrainSettings
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training.planning.shapes import LLAMA_7B, LLAMA_8B, QWEN3_30B_A3B, SMOLLM3, shape


def on_gpus(model, gpu, count, nodes=1, length=2048, **hardware):
    work = Workload(HardwareSettings(**hardware), shape(**model), TrainSettings(), length)
    return choose(work, Devices("cuda", gpu, count, find_gpu(gpu).memory_bytes), nodes)


def on_cpus(**hardware):
    return place(
        Workload(HardwareSettings(device="cpu", **hardware), shape(depth=1), TrainSettings(), 64)
    )


@pytest.mark.parametrize(
    ("model", "gpu", "count", "nodes", "strategy", "shard_size"),
    [
        (SMOLLM3, "a100-80gb", 1, 1, "single", 1),
        (SMOLLM3, "a100-80gb", 4, 1, "ddp", 1),
        (SMOLLM3, "a100-40gb", 4, 1, "full", 4),
        (LLAMA_7B, "a100-80gb", 8, 8, "hybrid", 8),
        (LLAMA_7B, "l4", 4, 8, "full", 32),
    ],
)
def test_the_fastest_strategy_that_fits_is_chosen(model, gpu, count, nodes, strategy, shard_size):
    chosen = on_gpus(model, gpu, count, nodes)
    assert (chosen.strategy, chosen.shard_size) == (strategy, shard_size)
    assert "GiB" in chosen.reason


def test_the_presets_disagree_where_ddp_only_just_fits():
    balanced, speed, frugal = (
        on_gpus(SMOLLM3, "a100-80gb", 4, length=8192, preset=preset)
        for preset in ("balanced", "speed", "memory_efficient")
    )
    assert (balanced.strategy, balanced.offload) == ("full", False)
    assert "ddp would need" in balanced.reason
    assert (speed.strategy, speed.bucket_mb) == ("ddp", 100)
    assert (frugal.strategy, frugal.offload) == ("full", True)


def test_the_reason_names_the_checkpointing_of_a_run_that_only_just_fits():
    train = TrainSettings(precision="pure-bf16")
    work = Workload(HardwareSettings(), shape(**LLAMA_8B), train, 2048)
    chosen = choose(work, Devices("cuda", "h100", 1, find_gpu("h100").memory_bytes), 1)
    assert chosen.reason.endswith("63.6 GiB of 79.2 GiB with activation checkpointing")


def test_one_gpu_can_offload():
    chosen = on_gpus(SMOLLM3, "rtx-4090", 1, offload=True)
    assert (chosen.strategy, chosen.devices, chosen.offload) == ("full", 1, True)


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        ({}, ("single", 1, 1)),
        ({"devices": 2}, ("ddp", 2, 1)),
        ({"devices": 2, "strategy": "full"}, ("full", 2, 2)),
        ({"devices": 4, "strategy": "hybrid"}, ("hybrid", 4, 2)),
        ({"devices": 1, "strategy": "full"}, ("single", 1, 1)),
        ({"devices": 2, "preset": "memory_efficient"}, ("full", 2, 2)),
    ],
)
def test_any_strategy_can_be_forced_on_cpu_processes(hardware, expected):
    chosen = on_cpus(**hardware)
    assert (chosen.strategy, chosen.devices, chosen.shard_size) == expected
    assert not chosen.offload


def test_torchrun_decides_the_number_of_processes(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "6")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    chosen = on_cpus(strategy="hybrid")
    assert (chosen.devices, chosen.nodes, chosen.shard_size) == (6, 2, 3)


@pytest.mark.parametrize(
    ("hardware", "said"),
    [
        ({"devices": 2, "strategy": "single"}, "2 processes"),
        ({"devices": 4, "strategy": "hybrid", "shard_size": 3}, "does not divide"),
        ({"devices": 2, "strategy": "ddp", "offload": True}, "needs sharding"),
    ],
)
def test_contradictions_are_refused(hardware, said):
    with pytest.raises(UserError, match=said):
        on_cpus(**hardware)


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        detect_devices("cuda:99")


@pytest.mark.parametrize(
    ("reported", "teraflops"),
    [
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
    ],
)
def test_a_card_is_known_by_the_name_that_its_driver_gives(reported, teraflops):
    assert peak_flops(reported, "bf16") == (teraflops and teraflops * 1e12)


@pytest.mark.parametrize(
    ("typed", "key"),
    [
        *((gpu.key, gpu.key) for gpu in GPUS),
        ("H100 80GB", "h100"),
        ("h100-sxm", "h100"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("A100_80G", "a100-80gb"),
        ("a100-40", "a100-40gb"),
        ("4090", "rtx-4090"),
        ("rtx4090-24gb", "rtx-4090"),
    ],
)
def test_a_card_is_known_as_people_type_it(typed, key):
    assert find_gpu(typed).key == key


@pytest.mark.parametrize(
    ("typed", "said"),
    [("a100", "two sizes"), ("a100-24gb", r"l4 \(24 GB\)"), ("l40", "Did you mean l40s")],
)
def test_an_unclear_card_is_never_guessed(typed, said):
    with pytest.raises(UserError, match=said):
        find_gpu(typed)


def test_a_gpu_recomputes_only_what_does_not_fit():
    work = Workload(HardwareSettings(), shape(**SMOLLM3), TrainSettings(), 8192)
    small, usual, large = (
        work.gpu_budget(Placement(device="cuda"), gigabytes * 2**30) for gigabytes in (64, 80, 141)
    )
    assert small[1] < 2048 <= small[0]
    assert usual[0] == usual[1] < 8192 < large[1]


@pytest.mark.parametrize("level", Recompute)
def test_a_longer_sample_takes_the_next_level_and_offloading_is_counted_on_the_host(level):
    length, gpu = (2048, 32_768, 131_072, 350_000)[level], Placement(device="cuda")
    model = replace(shape(**LLAMA_8B), trainable=4 * 10**7)
    work = Workload(HardwareSettings(), model, TrainSettings(), length)
    assert work.recompute(gpu, 85 * 10**9, length) == level
    assert work.fits(gpu, 85 * 10**9)
    assert (work.host_memory(gpu, 85 * 10**9) > 90e9) == (level == Recompute.OFFLOAD)


def test_depth_10_at_its_reported_speed_has_its_reported_mfu():
    flops = shape(depth=10).flops_per_token(2048)
    assert flops == pytest.approx(5.78e8, rel=1e-3)
    assert 285_000 * flops / peak_flops("a100-40gb", "bf16") == pytest.approx(0.53, abs=0.005)


def test_adamw_holds_16_bytes_a_parameter_and_sharding_divides_them():
    model = shape(**SMOLLM3)
    for shards in (1, 8):
        memory = estimate_memory(model, 1024, shards=shards)
        state = memory.weights + memory.gradients + memory.optimizer
        assert state == 16 * model.parameters / shards


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_estimate_of_activations_is_close_to_what_autograd_keeps(precision):
    model = tiny_model(num_hidden_layers=8, hidden_size=64, intermediate_size=256)

    def kept(tokens):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with (
            torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
            torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"),
        ):
            model.model(torch.zeros(1, tokens, dtype=torch.long), use_cache=False)
        return sum(storage.nbytes() for storage in storages.values())

    estimate = activation_bytes(ModelShape.of(model), precision, checkpointing=False)
    assert estimate == pytest.approx((kept(32) - kept(16)) / 16, rel=0.1)


@pytest.mark.parametrize("train", [{}, {"optimizer": "adamw-8bit"}, {"best_by": "exact_match"}])
def test_what_the_engine_cannot_shard_is_never_planned_sharded(train):
    model = replace(shape(**LLAMA_7B), quantized=not train)

    def placed(**hardware):
        work = Workload(HardwareSettings(**hardware), model, TrainSettings(**train), 2048)
        return choose(work, Devices("cuda", "l4", 8, find_gpu("l4").memory_bytes), 1)

    for preset in ("balanced", "memory_efficient"):
        chosen = placed(preset=preset)
        assert (chosen.strategy, chosen.offload) == ("ddp", False)
        assert "cannot be sharded" in chosen.reason
    for forced in ({"strategy": "full"}, {"offload": True}):
        with pytest.raises(UserError, match=r"cannot be sharded.*strategy: auto and remove"):
            placed(**forced)


def test_idle_experts_are_sharded_with_their_layers():
    model = shape(**QWEN3_30B_A3B)
    memory = estimate_memory(model, 2048, shards=8, checkpointing=True)
    assert model.parameters == pytest.approx(30e9, rel=0.01)
    assert 16 * model.parameters / 8 < memory.total < 72 * 2**30


def test_the_kv_cache_counts_a_prompt_once_and_takes_no_more_than_is_free():
    def total(prompt, answer):
        sampling = {"group_size": 8, "max_new_tokens": answer}
        train = TrainSettings(rewards=["a.py:b"], batch_size=32, sampling=sampling)
        work = Workload(HardwareSettings(), shape(**SMOLLM3), train, prompt + answer)
        return work.memory(Placement(device="cuda"), 512, True, 80 * 2**30).total

    keys_and_values = 2 * 36 * 512 * 2
    assert total(512, 1024) - total(256, 1024) == 32 * 256 * keys_and_values
    assert total(256, 1280) - total(256, 1024) == 256 * 256 * keys_and_values
    assert total(256, 8192) == pytest.approx(0.88 * 80 * 2**30)


def test_the_engine_gives_qlora_the_budget_of_its_4_bit_weights(tiny_model_folder):
    pytest.importorskip("bitsandbytes")
    settings = ModelSettings(name=str(tiny_model_folder), lora=LoraSettings(quantize=True))
    model = build_trainable(settings, tiny_tokenizer(), 64, 0, torch.device("cpu"), torch.float32)
    held = sum(weight.nbytes for weight in model.parameters())
    scales = sum(
        w.quant_state.absmax.nbytes for w in model.parameters() if hasattr(w, "quant_state")
    )
    work = Workload(HardwareSettings(), ModelShape.of(model), TrainSettings(), 64)
    assert work.memory(Placement(), 64, False).weights == held + scales
    assert shape_of(settings).quantized


def test_an_old_driver_is_named_with_the_way_out(monkeypatch):
    def too_old():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12040). Please update it."
        )

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", too_old)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(UserError, match=r"built for CUDA 13.*12040.*CUDA 12\.6 build"):
        detect_devices()


def test_a_rented_gpu_is_not_left_idle_by_a_torch_without_cuda(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr("fournee.training.planning.devices._DEVICE_FILES", tmp_path)
    monkeypatch.setattr("torch.version.cuda", None)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match="built without CUDA"):
        detect_devices()
    assert not detect_devices("cpu").is_gpu
