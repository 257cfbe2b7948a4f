"""Inductor, Triton and ptxas for this card. After its trial, a run compiles nothing."""

import pytest

from fournee.training.models import compiling
from tests.stand_in.runs import FLASH, GRPO, pretrained, tokens, train


@pytest.fixture(autouse=True)
def no_graph_may_be_missing(monkeypatch):
    """A run would do without the graph, and only be slower."""
    monkeypatch.setattr(compiling, "_WHEN_FROZEN", "fail_on_recompile")


def compiled(*given, **settings):
    run = train(*given, compile="auto", **settings)
    assert (run.method.compiled, run.method.attention, run.method.fallbacks) == (True, FLASH, [])
    return run


@pytest.mark.parametrize("recompute", ["auto", "on"])
def test_the_trials_graphs_serve_from_one_sample_to_full_micro_batches(recompute):
    hardware = {"activation_checkpointing": recompute}
    for batch_size in (1, 1500):
        run = compiled(pretrained(), batch_size=batch_size, hardware=hardware)
        assert run.meter.steps[-1].waits == 1
    assert run.history.steps[-1].tokens > run.method.micro_batch_tokens > 30_000


def test_compiled_layers_launch_half_as_many_kernels():
    launches = [run(pretrained()).meter.steps[-1].launches for run in (compiled, train)]
    assert launches[0] < 0.6 * launches[1]


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_they_serve_the_reference_and_the_prepass(objective):
    compiled(pretrained(), tokens("pairs"), objective=objective)


def test_grpo_captures_one_graph_a_step_and_holds_no_more_memory_as_it_goes():
    run = compiled(pretrained(), tokens("prompts"), **GRPO, steps=10, batch_size=3)
    assert [step.captures for step in run.meter.steps] == [1] * 10
    assert run.meter.held[9] == pytest.approx(run.meter.held[1], abs=2**16)
