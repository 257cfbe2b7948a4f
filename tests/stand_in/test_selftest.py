"""Here the self-test may fail only in comparisons of values."""

import pytest

from fournee.training import detect_devices
from fournee.training.selftest.machine import Machine
from fournee.training.selftest.parts import run_part

# Each of the others compiles a model of its own, which takes minutes.
NOT_COMPILED = ["kernels", "packing", "resume", "out_of_memory", "sampler", "export", "lora_export"]
NOT_COMPILED += ["long_context", "pure_bf16"]


@pytest.mark.parametrize("part", NOT_COMPILED)
def test_a_part_runs_to_its_end(part, tmp_path):
    finding = run_part(part, Machine(detect_devices(), tmp_path))
    assert finding.result in ("passed", "mismatch"), finding.detail
