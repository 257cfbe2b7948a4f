import math

import pytest

from fournee.training.evaluation.generation.results import Generations, Round
from fournee.training.evaluation.results.gates import check_gates
from fournee.training.evaluation.results.intervals import Comparison, LossComparison
from fournee.training.evaluation.results.metrics import Metrics, Score
from fournee.training.settings.evaluation import EvaluateSettings, GateSettings

SOUND = {"loss": 1.0, "base_loss": 2.0, "perplexity": 2.7, "bits_per_byte": 0.9, "core": 0.2}
SOUND |= {
    "drift": 0.3,
    "tasks": {"chrf": Comparison(value=0.6, base=0.5, low=0.02, high=0.2, items=9)},
}
SOUND |= {"loss_change": LossComparison(value=1, base=2, low=-1.2, high=-0.8, items=9)}
SCORES = {"quiz": Score(value=0.6, items=10)}


def blocking(gates=None, publishing=True, passed=10, total=10, held_out=False, **metrics):
    tests = Generations(total=total, passed=passed, held_out=held_out)
    measured = Metrics(**SOUND | metrics, scores=SCORES)
    found = check_gates(GateSettings(**gates or {}), measured, tests)
    return [gate.name for gate in found if gate.holds_back and (publishing or gate.binds)]


@pytest.mark.parametrize(
    ("fault", "gates"),
    [
        ({}, []),
        ({"loss": math.nan}, ["finite_loss", "beats_base"]),
        ({"loss": 2.1}, ["beats_base"]),
        ({"loss": None, "base_loss": None}, ["beats_base"]),
        ({"passed": 9}, ["min_tests"]),
        ({"passed": 0, "total": 0}, ["min_tests"]),
        ({"passed": 5, "held_out": True}, []),
        ({"passed": 4, "held_out": True}, ["min_tests"]),
    ],
)
def test_default_gates_stop_a_broken_model_only_where_it_would_be_published(fault, gates):
    assert blocking(**fault) == gates
    assert blocking(publishing=False, **fault) == []


@pytest.mark.parametrize(
    ("name", "met", "missed"),
    [
        ("max_loss", 1.0, 0),
        ("max_perplexity", 3, 2),
        ("max_bits_per_byte", 1, 0.5),
        ("min_core", 0.2, 0.3),
        ("max_drift", 0.3, 0.2),
        ("min_tests", 0.7, 0.71),
    ],
)
def test_a_gate_that_the_user_sets_always_binds(name, met, missed):
    assert blocking({name: met}, publishing=False, passed=7) == []
    assert blocking({name: missed}, publishing=False, passed=7) == [name]


@pytest.mark.parametrize(
    ("gate", "name", "met", "missed"),
    [
        ("min_scores", "chrf", 0.6, 0.7),
        ("min_gains", "chrf", 0, 0.05),
        ("min_gains", "loss", 0.8, 0.9),
    ],
)
def test_a_gate_holds_a_metric_or_the_bad_end_of_its_interval(gate, name, met, missed):
    assert blocking({gate: {name: met}}, publishing=False) == []
    assert blocking({gate: {name: missed}}, publishing=False) == [f"{gate}.{name}"]


def test_gates_can_be_switched_off_apart_from_a_finite_loss():
    off = {"beats_base": False, "min_tests": 0}
    assert blocking(off, loss=9.0, passed=0) == []
    assert blocking(off | {"max_loss": 5}, loss=math.nan) == ["finite_loss", "max_loss"]


@pytest.mark.parametrize(("last", "passes"), [(0.6, True), (0.4, False), (None, False)])
def test_after_rounds_the_reward_decides_and_not_the_loss_on_the_model_s_own_answers(last, passes):
    counts = dict.fromkeys(("number", "sampled", "valid", "distinct", "kept"), 1)
    rounds = [Round(**counts, mean_reward=r, kept_reward=1, best=[]) for r in (0.5, 0.9, last)]
    tests = Generations(total=1, passed=1, rounds=rounds)
    gates = check_gates(GateSettings(), Metrics(loss=2, base_loss=1), tests)
    assert [gate.name for gate in gates if gate.holds_back] == ([] if passes else ["beats_base"])


def test_a_benchmark_that_scores_low_or_never_ran_fails_its_gate():
    limits = {"min_scores": {"quiz": 0.7, "other": 0.1}}
    assert blocking(limits) == ["min_scores.quiz", "min_scores.other"]
    assert blocking({"min_scores": {"quiz": 0.6}}) == []


def test_a_gate_on_a_misspelt_benchmark_is_refused_with_the_settings():
    with pytest.raises(ValueError, match="Did you mean quiz"):
        GateSettings(min_scores={"quizz": 1}).refuse_unmeasured(
            EvaluateSettings(benchmarks=["tasks/quiz.jsonl"])
        )


def test_a_loss_that_is_not_finite_survives_the_file(tmp_path):
    Metrics(loss=math.nan, perplexity=math.inf).write(tmp_path / "metrics.json")
    read = Metrics.read(tmp_path / "metrics.json")
    assert math.isnan(read.loss) and read.perplexity == math.inf


def test_a_score_on_which_lower_is_better_takes_a_ceiling_and_never_passes_a_floor():
    def passes(perplexity, **gates):
        score = Score(value=perplexity, metric="word_perplexity", higher_is_better=False, items=9)
        metrics = Metrics(**SOUND, scores={"wiki": score})
        return check_gates(GateSettings(**gates), metrics, None)[-1].passed

    assert not passes(3e7, min_scores={"wiki": 0.4})
    assert not passes(3e7, max_scores={"wiki": 20})
    assert passes(12, max_scores={"wiki": 20})
