import pytest

from fournee.training.diagnosis.scaling import fit_law
from fournee.training.diagnosis.search_space import Dimension
from fournee.training.diagnosis.sweep_results import SweepResults, SweepTrial
from fournee.training.errors import UserError
from fournee.training.reporting.sweep import sweep_page
from fournee.training.settings.experiment import Experiment


def test_a_known_law_is_recovered():
    law = fit_law([(flops, 0.7 + 900 * flops**-0.2) for flops in (1e13, 1e14, 1e15, 1e16, 1e17)])
    assert (law.floor, law.exponent) == pytest.approx((0.7, 0.2), rel=0.02)
    assert law.at(1e19) == pytest.approx(0.7 + 900 * 1e19**-0.2, rel=0.01)


def test_few_points_get_no_floor_and_one_gets_no_law():
    assert fit_law([(1e10, 3.0), (1e11, 2.0), (1e12, 1.8)]).floor == 0
    assert fit_law([(1e10, 3.0), (1e10, 2.0), (1e11, float("nan"))]) is None


def trial(name, score, state="finished", flops=1.0, **values):
    values = {key.replace("_", "."): value for key, value in values.items()}
    return SweepTrial(experiment=name, values=values, state=state, score=score, flops=flops)


def test_the_law_goes_through_the_best_trial_of_each_depth():
    trials = [
        trial("a", 3.0, flops=1e10, model_depth="1"),
        trial("b", 9.0, flops=1e10, model_depth="1"),
        trial("c", 1.5, flops=1e12, model_depth="2"),
    ]
    results = SweepResults.of("s", "bits_per_byte", trials)
    assert results.law.at(1e10) == pytest.approx(3.0)
    assert "against compute" in sweep_page(results, {})


def test_only_a_finished_trial_is_best_and_its_values_stay_text():
    trials = [trial("a", 1.0, "stopped early", x="1"), trial("b", 2.0, x="<script>")]
    results = SweepResults.of("s", "validation_loss", trials)
    assert (results.best, results.law) == ("b", None)
    assert "<script>" not in sweep_page(results, {})


def test_the_page_shows_only_the_settings_that_are_safe_to_share():
    values = {
        "train.lr": "3e-4",
        "train.optimizer": "muon",
        "data.source": "/srv/undisclosed/chats.jsonl",
        "data.system_prompt": "The password is crumpet",
        "model.lora": "{rank: 3}",
    }
    settings = Experiment.model_validate(
        {
            "model": {"name": "model", "lora": {"rank": 3}},
            "data": {key: values[f"data.{key}"] for key in ("source", "system_prompt")},
            "train": {"lr": 3e-4, "optimizer": "muon"},
        }
    )
    trials = [
        SweepTrial(experiment="a", values=values, state="finished", score=1.0),
        SweepTrial(experiment="b", values=values, state="failed", reason="crumpet is wrong"),
    ]
    page = sweep_page(SweepResults.of("s", "validation_loss", trials), {"a": settings})
    assert all(f"<td>{cell}</td>" in page for cell in ("3e-4", "muon", "chats.jsonl", "{rank: 3}"))
    assert "crumpet" not in page and "undisclosed" not in page


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a=8, 16,8", ("8", "16")),
        ("a=[0.9,0.95],[0.9,0.99]", ("[0.9,0.95]", "[0.9,0.99]")),
        ("a='Oui, chef',l'autre,d'ici", ("'Oui, chef'", "l'autre", "d'ici")),
        ("a=../one,../two", ("../one", "../two")),
    ],
)
def test_choices_are_split_at_their_own_commas(text, values):
    assert Dimension.parse(text) == Dimension(key="a", values=values)


def test_a_range_over_orders_of_magnitude_is_logarithmic():
    assert Dimension.parse("a=1e-5..1e-4").is_logarithmic
    assert not Dimension.parse("a=0..0.3").is_logarithmic


@pytest.mark.parametrize("text", ["a", "a=1", "=1,2", "a=1,,2", "a=2..1", "a=1..1e999"])
def test_what_is_no_dimension_is_refused(text):
    with pytest.raises(UserError, match="--vary"):
        Dimension.parse(text)
