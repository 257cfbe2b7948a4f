import pytest
from pydantic import ValidationError

from fournee.training.settings.evaluation import EvaluateSettings, GenerateSettings
from fournee.training.settings.rounds import RoundSettings


@pytest.mark.parametrize(
    ("section", "needed"), [(GenerateSettings, {}), (RoundSettings, {"scorer": "exact_match"})]
)
def test_a_seed_has_an_upper_bound(section, needed):
    assert section(**needed, seed=2**63 - 1).seed == 2**63 - 1
    with pytest.raises(ValidationError, match=r"seed\s+Input should be less than"):
        section(**needed, seed=2**70)


def test_a_misspelt_metric_gets_its_right_name():
    with pytest.raises(ValidationError, match=r"no metric exact_mach\. Did you mean exact_match"):
        EvaluateSettings(metrics=["exact_mach"])
