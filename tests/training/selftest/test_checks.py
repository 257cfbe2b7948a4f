"""The self-test passes on sound code, and fails on each fault that is planted in the engine."""

import pytest
from torch.nn.functional import scaled_dot_product_attention

from fournee.training.algorithms.grpo import GRPO
from fournee.training.algorithms.preference import AnswerScores
from fournee.training.checkpoints.saver import Saver
from fournee.training.forward import attention
from fournee.training.loop.engine import Engine
from fournee.training.models import export_check, merging
from fournee.training.optim import stochastic_rounding
from fournee.training.sampling.kv_cache import KVCache
from fournee.training.selftest.parts import PARTS, TIMINGS, run_part

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [name for name in PARTS if name not in TIMINGS])
def test_sound_code_passes(name, machine):
    finding = run_part(name, machine)
    needs_more = "out_of_memory" if not machine.has_gpu else "several_devices"
    assert finding.result == ("skipped" if name == needs_more else "passed"), finding.detail


def results(machine, *names):
    return [run_part(name, machine).result for name in names]


def test_a_kernel_may_decline_a_soft_cap_and_nothing_else(machine, monkeypatch):
    def offering(declines):
        def kernel(q, k, v, bounds, options):
            if declines(options):
                raise NotImplementedError
            return attention.per_sample(q, k, v, bounds, options)

        kernels = {"flash": kernel, "SDPA": attention.per_sample}
        monkeypatch.setattr("fournee.training.forward.fast_path.kernels_for", lambda *_: kernels)
        return results(machine, "kernels")

    assert offering(lambda options: options.softcap) == ["passed"]
    assert offering(lambda options: options.window) == ["failed"]


def test_a_mask_that_leaks_between_samples_is_found(machine, monkeypatch):
    def leaking(q, k, v, bounds, options):
        row = (x.transpose(0, 1)[None] for x in (q, k, v))
        output = scaled_dot_product_attention(*row, is_causal=True, enable_gqa=True)
        return output[0].transpose(0, 1)

    for kernel in ("per_sample", "in_blocks", "torch_varlen"):
        monkeypatch.setattr(attention, kernel, leaking)
    assert results(machine, "kernels", "packing", "sft") == ["mismatch", "failed", "failed"]


def test_a_wrong_gradient_scale_is_found(machine, monkeypatch):
    update = Engine.update

    def too_large(engine, *arguments):
        for weight in engine.optimizers.groups[0]["params"]:
            weight.grad *= 1.1
        update(engine, *arguments)

    monkeypatch.setattr(Engine, "update", too_large)
    assert results(machine, "whole_step", "lora") == ["mismatch"] * 2


def test_a_lost_optimizer_state_is_found(machine, monkeypatch):
    load = Saver.load

    def forgetting(saver, path):
        state = load(saver, path)
        for optimizer in saver.optimizers:
            optimizer.state.clear()
        return state

    monkeypatch.setattr(Saver, "load", forgetting)
    assert results(machine, "resume") == ["mismatch"]


def test_a_wrong_reference_or_advantage_is_found(machine, monkeypatch):
    of, advantages = AnswerScores.of, GRPO.advantages
    monkeypatch.setattr(AnswerScores, "of", lambda own, ref: of(own, [x * 1.05 for x in ref]))
    monkeypatch.setattr(GRPO, "advantages", lambda *given: advantages(*given)[::-1])
    assert results(machine, "dpo", "grpo") == ["mismatch"] * 2


def test_a_sampler_that_reuses_a_block_too_soon_is_found(machine, monkeypatch):
    def free_even_if_shared(cache, blocks):
        if blocks and len(blocks) * cache.block_size > 64:  # longer than any in the trial
            cache._free += blocks
        else:
            release(cache, blocks)

    release = KVCache.release
    monkeypatch.setattr(KVCache, "release", free_even_if_shared)
    assert results(machine, "sampler") == ["mismatch"]


def test_rounding_to_nearest_is_found(machine, monkeypatch):
    monkeypatch.setattr(stochastic_rounding, "round_into", lambda own, wide, _: own.copy_(wide))
    assert results(machine, "pure_bf16") == ["mismatch"]


def test_an_export_that_loses_its_adapter_is_found(machine, monkeypatch):
    monkeypatch.setattr(merging, "_merged", lambda module: getattr(module, "base_layer", module))
    monkeypatch.setattr(export_check.ExportCheck, "model_in", lambda *_: None)
    assert results(machine, "lora_export") == ["mismatch"]
