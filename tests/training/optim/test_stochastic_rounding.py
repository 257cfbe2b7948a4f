"""bf16 weights keep small updates on average, and a run on them is repeatable."""

import pytest
import torch

from fournee.training import FourneeError, Trainer
from fournee.training.optim import stochastic_rounding
from fournee.training.optim.stochastic_rounding import (
    StochasticRounding,
    round_into,
    rounding_noise,
)
from tests.engines import Crash, random_store, same_weights
from tests.tiny import tiny_model


@pytest.mark.parametrize("value", [1 + 2**-10, -1 - 2**-9, 3e-20, 0.0, 2 - 2**-12])
def test_rounding_gives_a_neighbour_and_is_unbiased(value):
    values, rounded = torch.full((2**17,), value), torch.empty(2**17, dtype=torch.bfloat16)
    round_into(rounded, values, rounding_noise(values, torch.Generator().manual_seed(0)))
    assert len(rounded.unique()) == (2 if value else 1)
    assert rounded.double().mean().item() == pytest.approx(value, rel=4e-5, abs=0)


def test_adamw_in_chunks_moves_as_in_fp32_where_plain_bf16_stalls(monkeypatch):
    monkeypatch.setattr(stochastic_rounding, "_CHUNK_ELEMENTS", 3000)

    def moved(dtype, wrap=lambda optimizer: optimizer):
        weight = torch.nn.Parameter(torch.ones(100, 100, dtype=dtype))
        optimizer = wrap(torch.optim.AdamW([weight], 1e-4, weight_decay=0, fused=True))
        for step in range(40):
            weight.grad = torch.full_like(weight, 1 + step % 3)
            optimizer.step()
        assert optimizer.state[weight]["step"] == 40
        return 1 - weight.detach().double().mean().item()

    rounded = moved(torch.bfloat16, lambda optimizer: StochasticRounding(optimizer, seed=0))
    assert rounded == pytest.approx(moved(torch.float32), rel=0.03)
    assert moved(torch.bfloat16) == 0


@pytest.mark.parametrize("optimizer", ["adamw", "adamw-8bit", "muon", "sgd"])
def test_a_run_holds_no_fp32_copy_and_resumes_exactly(optimizer, tmp_path):
    if optimizer == "adamw-8bit":
        pytest.importorskip("bitsandbytes")
    store = random_store(tmp_path)

    def train(folder, *callbacks):
        settings = {"steps": 4, "batch_size": 2, "lr": 1e-3, "checkpoint": {"every": 2}}
        settings |= {"precision": "pure-bf16", "optimizer": optimizer, "callbacks": callbacks}
        trainer = Trainer(tiny_model(), store, folder=tmp_path / folder, **settings)
        trainer.train()
        return trainer.engine

    unbroken = train("unbroken")
    with pytest.raises(KeyboardInterrupt):
        train("resumed", Crash(4))
    assert same_weights(train("resumed").model, unbroken.model)
    assert not same_weights(unbroken.model, tiny_model().bfloat16())
    for member in unbroken.optimizers.members:
        for weight, state in member.state.items():
            moments = [each for each in state.values() if getattr(each, "shape", 0) == weight.shape]
            assert moments and all(each.itemsize <= 2 for each in [weight, *moments])


def test_a_programs_own_optimizer_is_refused(tmp_path):
    with pytest.raises(FourneeError, match="built-in optimizer"):
        Trainer(
            tiny_model(), random_store(tmp_path), precision="pure-bf16", optimizer=torch.optim.Adam
        )
