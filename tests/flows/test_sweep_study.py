import math

import pytest

from fournee.flows.sweep_study import Study
from fournee.tasks.commands.sweep_design import claim, design_sweep
from fournee.training.diagnosis.sweep_results import SweepTrial
from fournee.training.errors import UserError

pytestmark = pytest.mark.slow


@pytest.fixture
def root(tmp_path):
    (tmp_path / "params.yaml").write_text(
        "experiments: {a: {model: {depth: 1}, data: {source: a.txt}, train: {steps: 9}}}"
    )
    return tmp_path


def search(folder, design, trials, killed=False):
    """The values tried, where the best rate is 1e-3. With `killed`, each trial is begun twice."""
    folder.mkdir()
    study = Study(folder, design)
    for _ in range(trials):
        if killed:
            study.next()
            study = Study(folder, design)
        trial, values = study.next()
        score = abs(math.log10(float(values["train.lr"])) + 3)
        study.tell(trial, SweepTrial(experiment="x", values=values, state="finished", score=score))
    return [trial.values for trial in study.done()]


def test_a_grid_tries_each_point_once_in_order(root):
    design = design_sweep(root, "a", ["train.lr=1e-3,1e-2", "train.seed=1,2"], [], None)
    tried = [tuple(values.values()) for values in search(root / "a 100%?", design, 4)]
    assert tried == [("1e-3", "1"), ("1e-3", "2"), ("1e-2", "1"), ("1e-2", "2")]


@pytest.mark.parametrize("kind", ["random", "bayes"])
def test_a_killed_search_tries_what_an_unbroken_one_does(root, kind):
    design = design_sweep(root, "a", ["train.lr=1e-6..1", "train.batch_size=2..64"], [], kind)
    unbroken = search(root / "unbroken", design, 6)
    assert search(root / "killed", design, 6, killed=True) == unbroken
    assert len({values["train.lr"] for values in unbroken}) == 6
    assert all(2 <= int(values["train.batch_size"]) <= 64 for values in unbroken)


def test_a_bayesian_search_closes_in(root):
    def last_misses(kind):
        tried = search(root / kind, design_sweep(root, "a", ["train.lr=1e-9..1"], [], kind), 20)
        return sum(abs(math.log10(float(values["train.lr"])) + 3) for values in tried[10:])

    assert last_misses("bayes") < last_misses("random")


@pytest.mark.parametrize(
    ("vary", "objective"),
    [
        ("train.lr=1e-3,1e-2", "validation_loss"),
        ("model.depth=1,2", "bits_per_byte"),
        ("tokenizer.vocab_size=512,1024", "bits_per_byte"),
    ],
)
def test_trials_are_ranked_by_a_figure_that_they_share(root, vary, objective):
    assert design_sweep(root, "a", [vary], [], None).objective == objective


def test_trials_of_different_sizes_validate_on_the_same_tokens(root):
    design = design_sweep(root, "a", ["train.batch_size=2,64"], [], None)
    assert design.overrides == ("validation.tokens=32768",)


@pytest.mark.parametrize(
    ("vary", "kind", "said"),
    [
        (["train.lrr=1,2"], None, "Did you mean lr"),
        (["train.batch_size=4,0"], None, "batch_size"),
        (["hardware.workers=1,2"], None, "the same model"),
        (["train.lr=1e-4..1e-3"], "grid", "needs choices"),
        (["train.lr=1,2"], "bayesian", "Did you mean bayes"),
        (["train.lr=1,2", "train.lr=3,4"], None, "once for each"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(root, vary, kind, said):
    with pytest.raises(UserError, match=said):
        design_sweep(root, "a", vary, [], kind)


def test_one_name_cannot_hold_two_searches(root):
    first, second = (design_sweep(root, "a", [f"train.lr=1,{n}"], [], None) for n in (2, 3))
    claim(root / "mine", "mine", first)
    claim(root / "mine", "mine", first)
    with pytest.raises(UserError, match="another --name"):
        claim(root / "mine", "mine", second)
    assert first.default_name != second.default_name
