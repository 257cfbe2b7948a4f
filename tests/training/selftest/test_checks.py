"""The self-test passes on sound code, and fails on each fault that is planted in the engine."""

import json

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from typer.testing import CliRunner

from fournee.cli.app import app
from fournee.training.checkpoints.saver import Saver
from fournee.training.engine.precision import Precision
from fournee.training.engine.stepper import Stepper
from fournee.training.fastpath import attention
from fournee.training.selftest import checks, report, speed

pytestmark = pytest.mark.slow


@pytest.fixture
def selftest(monkeypatch):
    """The command, without the parts that start processes. Gives the checks that failed."""
    monkeypatch.setattr("fournee.tasks.logs.log_to_console", lambda: None)
    monkeypatch.setattr(report, "show_warnings_only", lambda: None)
    monkeypatch.setattr(report, "CHECKS", checks.CHECKS[:-1])

    def failures():
        result = CliRunner().invoke(app, ["selftest", "--json"])
        printed = json.loads(result.stdout)
        assert result.exit_code == 1 and not printed["passed"] and not printed["speed"]
        return {one["check"] for one in printed["checks"] if one["result"] == "failed"}

    return failures


@pytest.mark.parametrize("check", checks.CHECKS, ids=lambda check: check.__name__)
def test_sound_code_passes(check, tmp_path):
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    machine = checks.Machine(Precision.choose("auto", device), 1, tmp_path)
    finding = report.run_check(check, machine)
    needs_more = checks.several_devices if machine.has_gpu else checks.out_of_memory
    assert finding.result == ("skipped" if check is needs_more else "passed"), finding.detail


def test_a_mask_that_leaks_between_samples_is_found(selftest, monkeypatch):
    def leaking(q, k, v, bounds, options):
        row = (x.transpose(0, 1)[None] for x in (q, k, v))
        output = scaled_dot_product_attention(*row, is_causal=True, enable_gqa=True)
        return output[0].transpose(0, 1)

    for kernel in ("per_sample", "in_blocks", "torch_varlen"):
        monkeypatch.setattr(attention, kernel, leaking)
    assert {"kernels", "packing"} <= selftest()


def test_a_wrong_gradient_scale_is_found(selftest, monkeypatch):
    update = Stepper.update

    def too_large(stepper, *arguments):
        for weight in stepper.optimizers.groups[0]["params"]:
            weight.grad *= 1.1
        update(stepper, *arguments)

    monkeypatch.setattr(Stepper, "update", too_large)
    assert selftest() == {"whole_step"}


def test_a_lost_optimizer_state_is_found(selftest, monkeypatch):
    load = Saver.load

    def forgetting(saver, path):
        state = load(saver, path)
        for optimizer in saver.optimizers:
            optimizer.state.clear()
        return state

    monkeypatch.setattr(Saver, "load", forgetting)
    assert selftest() == {"resume"}


@pytest.mark.parametrize(
    ("gib", "model"), [(80, "SmolLM3-3B"), (48, "SmolLM2-1.7B"), (24, "SmolLM2-360M")]
)
def test_the_speed_is_taken_on_the_largest_model_that_the_card_holds(gib, model):
    assert speed.largest_that_fits(gib * 2**30) == model
