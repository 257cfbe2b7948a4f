from dataclasses import replace

import pytest
import torch

from fournee.training.planning.devices import Devices, find_gpu
from fournee.training.selftest import workloads
from fournee.training.selftest.machine import Machine, Skip
from fournee.training.selftest.parts import run_part
from fournee.training.selftest.random_runs import SMALL, random_chats, store_of, trainer_for
from fournee.training.selftest.speed import packed_batches


def card(key, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda precision: None)
    return Machine(Devices("cuda", key, 1, find_gpu(key).memory_bytes), None)


@pytest.mark.parametrize(("key", "model"), [("h100", "SmolLM3-3B"), ("a100-40gb", "SmolLM2-1.7B")])
def test_large_batch_is_timed_on_the_largest_model_that_the_card_holds(key, model, monkeypatch):
    assert workloads.large_batch(card(key, monkeypatch)).name == model


def test_a_shape_that_the_card_does_not_hold_is_skipped(monkeypatch):
    machine = card("l4", monkeypatch)
    with pytest.raises(Skip, match="Llama-3-8B does not fit"):
        workloads.lora_8b(replace(machine, devices=replace(machine.devices, memory_bytes=2**34)))


def test_the_baseline_learns_the_same_targets_as_the_engine(machine):
    timed = workloads.TimedStep("small", "llama", SMALL, random_chats([50, 23, 64, 41, 37]), 100, 3)
    (batch,) = packed_batches(timed, machine.device)
    theirs = timed.build(machine)(**batch, use_cache=False).loss.item()
    ours = trainer_for(timed.build(machine), store_of(timed.samples, machine.scratch)).train()
    assert theirs == pytest.approx(ours.final_loss, rel=machine.precision.tolerance)


@pytest.mark.slow
def test_both_sides_are_timed_on_the_same_work(machine):
    ours, theirs = (run_part(name, machine).speed for name in ("lora_1_7b", "lora_1_7b_baseline"))
    assert (ours.model, ours.batch_tokens) == (theirs.model, theirs.batch_tokens)
    assert min(ours.tokens_per_second, theirs.tokens_per_second) > 0
