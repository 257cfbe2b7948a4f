"""A sample of benchmarks/model_families.py: layers that differ, towers, state and experts."""

import pytest

from benchmarks.families.trial import Trials

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    return Trials(tmp_path_factory.mktemp("families"))


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5", "deepseek_v3"])
def test_a_family_trains_exports_and_generates(trials, family):
    outcome = trials.run(family)
    assert outcome.verdict == "right", outcome.reason
