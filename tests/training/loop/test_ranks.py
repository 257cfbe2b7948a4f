"""The engine on real gloo processes. One launch trains many cases, as launching is what is slow."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fournee.training.records import History
from tests.engines import random_store
from tests.tiny import save_tiny_model
from tests.training.loop import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]

FINE = {"micro_batch_size": 2}  # five samples on two ranks: one rank needs a filler
MUON = {"optimizer": "muon"}
BF16 = {"precision": "bf16"}
PURE = {"precision": "pure-bf16"}
CASES = {
    "ddp": ({"strategy": "ddp", "broadcast_buffers": True, **FINE}, {}),
    "ddp-unused": ({"strategy": "ddp", "find_unused_parameters": True, "bucket_mb": 1}, {}),
    "full": ({"strategy": "full", "micro_batch_size": 1, "prefetch_layers": 2}, {}),
    "zero-2": ({"strategy": "full", "zero": 2, "checkpoint_layout": "full", **FINE}, {}),
    "by-size": ({"strategy": "full", "wrap_size": 2000, "activation_checkpointing": "on"}, {}),
    "offload": ({"strategy": "full", "offload": True}, {}),
    "padded": ({"strategy": "full", "fast_path": False, **FINE}, {}),
    "bf16": ({"strategy": "ddp", **FINE}, BF16),
    "bf16-full": ({"strategy": "full", **FINE}, BF16),
    "muon": ({"strategy": "full"}, MUON),
    "long": ({"strategy": "full", "activation_checkpointing": "offload", **FINE}, {}),
    "pure-bf16": ({"strategy": "ddp", **FINE}, PURE),
    "pure-bf16-full": ({"strategy": "full"}, PURE | MUON),
}
QUANTIZED = {"8-bit": {"optimizer": "adamw-8bit"}, "qlora": {}} if find_spec("bitsandbytes") else {}


def back_to_step_3(root, source, name):
    shutil.copytree(root / source / "run/step-3", root / name / "run/step-3")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    random_store(root / "train")
    random_store(root / "validation", rows=3, seed=1)
    on_ranks.train(root, "one", {}, {})
    on_ranks.train(root, "one-muon", {}, MUON)
    on_ranks.train(root, "one-bf16", FINE, BF16)
    on_ranks.train(root, "one-trials", {}, {}, "trials")
    back_to_step_3(root, "one", "one-to-two")
    cases = [{"name": n, "hardware": h, "settings": s} for n, (h, s) in CASES.items()]
    cases += [
        {"name": "one-to-two", "hardware": {"strategy": "full"}, "settings": {}},
        {"name": "memory", "hardware": {"strategy": "ddp"}, "settings": {}, "fault": "memory"},
        {"name": "nan", "hardware": {"strategy": "full"}, "settings": {}, "fault": "nan"},
        {"name": "idle", "hardware": {"strategy": "ddp"}, "settings": {}, "fault": "idle"},
        {"name": "kernel", "hardware": {"strategy": "full"}, "settings": {}, "fault": "kernel"},
    ]
    cases += [
        {"name": f"{s}-trials", "hardware": {"strategy": s}, "settings": {}, "fault": "trials"}
        for s in ("ddp", "full")
    ]
    save_tiny_model(root / "base")
    cases += [{"name": n, "hardware": {}, "settings": s} for n, s in QUANTIZED.items()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *loopback, "-m", on_ranks.__name__, root, json.dumps(cases)],
        check=True,
        cwd=Path(__file__).parents[3],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        timeout=600,
    )
    return root


def history(root, name):
    return History.read(root / name / "history.json")


def notes(root, name):
    return json.loads((root / name / "notes.json").read_text())


def assert_same_run(root, name, reference="one"):
    weights = [load_file(root / each / "model/model.safetensors") for each in (name, reference)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
    found, wanted = history(root, name), history(root, reference)
    for kind in ("steps", "validations"):
        losses = [[record.loss for record in getattr(run, kind)] for run in (found, wanted)]
        assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.parametrize("name", [name for name in CASES if "bf16" not in name])
def test_two_ranks_match_one_process(name, root):
    assert_same_run(root, name, "one-muon" if name == "muon" else "one")
    assert float((root / name / "share").read_text()) == (1 if "ddp" in name else 0.5)


@pytest.mark.parametrize("name", ["bf16", "bf16-full"])
def test_two_ranks_in_bf16_have_the_gradients_of_one(name, root):
    found, wanted = ([s.grad_norm for s in history(root, n).steps] for n in (name, "one-bf16"))
    assert found == pytest.approx(wanted, rel=0.01)
    assert notes(root, name)["fallbacks"] == []


@pytest.mark.parametrize("name", ["ddp", "bf16"])
def test_ddp_accumulates_in_its_buckets_from_the_first_step(name, root):
    assert notes(root, name)["gradient_storages"] == 1


@pytest.mark.parametrize("name", ["pure-bf16", *QUANTIZED])
def test_replicas_stay_equal_with_rounded_or_quantized_numbers(name, root):
    first, second = notes(root, name)["weight_digests"]
    assert first == second


@pytest.mark.parametrize("name", ["pure-bf16", "pure-bf16-full", *QUANTIZED])
def test_two_ranks_learn_with_rounded_or_quantized_numbers(name, root):
    first, *_, last = history(root, name).validations
    assert last.loss < first.loss - 0.003


def test_ddp_bears_a_weight_that_gets_no_gradient(root):
    assert len(history(root, "idle").steps) == 6


def test_a_kernel_that_is_wrong_on_one_rank_is_dropped_by_all(root):
    assert "differs from its own" in notes(root, "kernel")["padded_because"]
    assert_same_run(root, "kernel")


def test_each_rank_writes_its_own_shard_unless_told_otherwise(root):
    counts = [len(list(root.glob(f"{name}/run/step-6/weights-*"))) for name in ("full", "zero-2")]
    assert counts == [2, 1]


def test_a_checkpoint_resumes_on_another_number_of_devices(root):
    back_to_step_3(root, "full", "two-to-one")
    on_ranks.train(root, "two-to-one", {}, {})
    for name in ("two-to-one", "one-to-two"):
        assert history(root, name).events[0].step == 3
        assert_same_run(root, name)


def test_out_of_memory_on_one_rank_is_mended_by_all(root):
    assert history(root, "memory").events[0].kind == "out_of_memory"
    assert_same_run(root, "memory")


def test_nan_on_one_rank_is_skipped_by_all(root):
    assert sum(not step.applied for step in history(root, "nan").steps) == 1
    weights = load_file(root / "nan/model/model.safetensors")
    assert all(weight.isfinite().all() for weight in weights.values())


@pytest.mark.parametrize("strategy", ["ddp", "full"])
def test_lr_trials_on_two_ranks_give_the_losses_of_one(root, strategy):
    one, two = (
        json.loads((root / f"{name}-trials/losses.json").read_text()) for name in ("one", strategy)
    )
    assert two == pytest.approx(one, rel=1e-5)
    assert two[0] == two[2] != two[1]
