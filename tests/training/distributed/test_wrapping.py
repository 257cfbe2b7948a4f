import pytest
import torch
import torch.distributed as dist

from fournee.training.distributed.world import World
from fournee.training.distributed.wrapping import Replicated
from fournee.training.records import Placement
from fournee.training.settings.hardware import HardwareSettings


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if fresh := not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    if fresh:
        dist.destroy_process_group()


def test_after_an_abandoned_step_ddp_still_holds_its_gradients_once(process_group):
    model = torch.nn.Linear(4, 1)
    parallel = Replicated(model, World(torch.device("cpu")), Placement(), HardwareSettings())
    parallel.begin(idle_weights=False)
    parallel.forward(torch.ones(4))
    parallel.abandon_step()
    for _ in range(3):
        parallel.clear_gradients()
        accumulated_in = model.weight.grad.data_ptr()
        parallel.forward(torch.ones(4)).backward()
        assert model.weight.grad.data_ptr() == accumulated_in  # which is the bucket
        assert model.weight.grad.tolist() == [[1] * 4]
