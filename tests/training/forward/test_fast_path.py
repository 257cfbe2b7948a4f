"""Whatever fails its trial is dropped, with its cause, and training is still right."""

import numpy as np
import pytest
import torch

from fournee.training.forward import attention, fast_path, working_copies
from fournee.training.optim.precision import Precision
from tests.engines import random_samples
from tests.training.forward.references import assert_matches_reference, lively

CPU = {"device": "cpu"}


def leaking(q, k, v, bounds, options):
    return attention.per_sample(q, k, v, bounds._replace(starts=bounds.starts[:, [0, -1]]), options)


def wrong_backward(q, k, v, bounds, options):
    return attention.per_sample(q, k, 2 * v - v.detach(), bounds, options)


def aligned_at_the_start(q, k, v, bounds, options):
    """Right only where each sample has as many queries as keys."""
    own = torch.cat(
        [
            torch.arange(n) + at
            for n, at in zip(np.diff(bounds.starts[0]), bounds.starts[1], strict=False)
        ]
    )
    return attention.per_sample(
        q, k[own], v[own], bounds._replace(starts=bounds.starts[[0, 0]]), options
    )


def missing(*_):
    raise ImportError("undefined symbol")


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (leaking, "the loss"),
        (wrong_backward, "the gradient of model."),
        (missing, "undefined symbol"),
    ],
)
def test_a_faulty_kernel_gives_way_with_a_warning(kernel, cause, store, monkeypatch, caplog):
    offered = {"Quick": kernel, "Sure": attention.per_sample}
    monkeypatch.setattr(fast_path, "kernels_for", lambda *_: offered)
    method = assert_matches_reference(lively(), store, CPU)
    [fallback] = method.fallbacks
    assert (method.attention, method.fast_path) == ("Sure", True)
    assert "Quick" in fallback and cause in fallback and fallback in caplog.text


def test_a_kernel_that_is_wrong_only_on_trees_gets_flat_packs(store, monkeypatch):
    monkeypatch.setattr(fast_path, "kernels_for", lambda *_: {"Flat": aligned_at_the_start})
    method = assert_matches_reference(lively(), store, CPU)
    assert method.attention == "Flat" and "Shared prefixes" in method.fallbacks[0]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_kernel_is_judged_for_the_self_test(precision, monkeypatch):
    offered = {
        "a": leaking,
        "b": wrong_backward,
        "c": aligned_at_the_start,
        "d": attention.per_sample,
    }
    monkeypatch.setattr(fast_path, "kernels_for", lambda *_: offered)
    arithmetic = Precision(precision, torch.device("cpu"))
    checks = fast_path.check_kernels(lively(), list(random_samples(3)), arithmetic)
    assert [bool(check.fault) for check in checks] == [True, True, True, False]
    assert checks[1].loss_gap < arithmetic.tolerance < checks[1].gradient_gap


def test_a_product_that_loses_the_gradient_gives_way_to_autocast(store, monkeypatch):
    monkeypatch.setattr(working_copies, "add_product", lambda *_: None)
    method = assert_matches_reference(lively(), store, CPU, 0.05, precision="bf16")
    assert "cast for each micro-batch" in method.fallbacks[0]


def test_a_machine_that_cannot_compile_trains_all_the_same(store, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_, **__: missing())
    method = assert_matches_reference(lively(), store, CPU | {"compile": "on"})
    assert not method.compiled
    assert "not compiled" in method.fallbacks[0] and "undefined symbol" in method.fallbacks[0]


def compiler(monkeypatch, change):
    """Its layers give `change(hidden states, whether the pack is a tree)`."""

    def compile_(function, **_):
        def layer(*given, **more):
            return change(function(*given, **more), more["packed"].bounds.spread is not None)

        return layer if hasattr(function, "__self__") else function

    monkeypatch.setattr(torch, "compile", compile_)


@pytest.mark.parametrize(
    "is_wrong",
    [
        lambda hidden, tree: hidden.shape[1] > 200,
        lambda hidden, tree: not tree,
        lambda hidden, tree: not torch.is_grad_enabled(),
    ],
    ids=["when full", "with no shared prefix", "in validation"],
)
def test_a_graph_that_is_wrong_only_sometimes_is_found(is_wrong, store, monkeypatch):
    compiler(monkeypatch, lambda x, tree: x.flip(-1) if is_wrong(x, tree) else x)
    hardware = CPU | {"compile": "on", "micro_batch_tokens": 256}
    method = assert_matches_reference(lively(), store, hardware)
    assert not method.compiled and "differs from its own" in method.fallbacks[0]


def test_the_compilers_trial_shrinks_until_it_fits(store, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    model = lively()
    model.model.norm.register_forward_pre_hook(
        lambda _, given: torch.empty(2**60) if given[0].shape[1] > 600 else None
    )
    method = assert_matches_reference(model, store, CPU | {"compile": "on"})
    assert method.compiled and not method.fallbacks


@pytest.mark.parametrize("packed", [True, False])
def test_cudnns_attention_is_off_in_a_step_and_on_again_after(packed, store):
    model, allowed = lively(), []
    model.model.norm.register_forward_hook(
        lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    assert_matches_reference(model, store, CPU | {"fast_path": packed})
    assert not any(allowed[len(store) :])  # the first are the reference's
    assert torch.backends.cuda.cudnn_sdp_enabled()
