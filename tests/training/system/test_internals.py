"""If one of these fails, a library has changed a private name that training/internals.py uses."""

import pytest
import torch
import torch.distributed as dist

from fournee.training.system import internals
from tests.tiny import tiny_model


def test_torch_still_maps_over_nested_tensors():
    nest = {"a": [torch.ones(1), "text"], "b": (torch.ones(1),)}
    assert internals.map_nested(torch.neg, nest) == {"a": [-1, "text"], "b": (-1,)}


def test_torch_still_has_softmaxs_backward_pass_in_place():
    scores, gradient = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    weights = scores.softmax(-1)
    weights.backward(gradient)
    internals.softmax_backward_(gradient, weights.detach())
    torch.testing.assert_close(gradient, scores.grad)


def test_ddp_can_still_forget_a_reduction(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    fresh = not dist.is_initialized()
    if fresh:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp, reduced = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)), []
        ddp.register_comm_hook(None, lambda _, bucket: reduced.append(bucket))
        ddp(torch.ones(2))
        internals.reset_ddp_reducer(ddp)
        with ddp.no_sync():
            ddp(torch.ones(2)).backward()
        assert not reduced
    finally:
        if fresh:
            dist.destroy_process_group()


def test_torch_still_takes_allocator_settings_while_it_runs(monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    internals.enable_expandable_segments()
    with pytest.raises((RuntimeError, ValueError)):  # so what it accepted, it understood
        torch._C._accelerator_setAllocatorSettings("expandable_segments:Perhaps")


def test_transformers_still_takes_its_attention_from_the_config():
    model, ids = tiny_model(), torch.ones(1, 4, dtype=torch.long)
    with internals.use_attention(model.config, "eager"):
        assert model(ids, output_attentions=True).attentions
    assert model.config._attn_implementation == "sdpa"
