import math
import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fournee.training.diagnosis.past_run import PastRun
from fournee.training.diagnosis.verdict import decide
from fournee.training.evaluation.generation.results import (
    Check,
    GenerationOutcome,
    Generations,
    MarkedAnswer,
)
from fournee.training.evaluation.results.intervals import LossComparison
from fournee.training.evaluation.results.metrics import Metrics
from fournee.training.exporting.results import CheckedFile, Exports
from fournee.training.records import History, ValidationRecord
from tests.training.diagnosis.results import ROWS, scored
from tests.training.planning.profiles import METHOD, experiment, profile, step

LORA = {"name": "a/model", "lora": {}}
RISEN = {"loss": 5, "loss_change": LossComparison(value=5, base=3.5, low=1, high=2, items=ROWS)}


def verdict(measured, steps=25, passes=1.0, failing=None, files=(), rounds_left=0, **sections):
    method = METHOD.model_copy(update={"objective": sections.pop("objective", "sft")})
    losses = [0.5 + 3 * math.exp(-20 * n / steps) for n in range(steps + 1)]
    history = History(
        steps=[step(n, loss=losses[n], passes=passes * n / steps) for n in range(1, steps + 1)],
        validations=[
            ValidationRecord(step=n, loss=losses[n], tokens=1, seconds=0)
            for n in range(0, steps + 1, steps // 5)
        ],
    )
    checks = [Check(name=failing, passed=False)] if failing else []
    answer = MarkedAnswer(text="", passed=not failing, checks=checks)
    tests = Generations(
        total=1,
        passed=int(not failing),
        tests=[GenerationOutcome(prompt="", base=answer, tuned=answer)],
    )
    tests = tests.model_copy(update={"base_passed": sections.pop("base_passed", 0)})
    metrics = Metrics(**{"loss": 0.5, "base_loss": 3.5, "split": "test"} | measured)
    exports, chosen = Exports(loss=0.5, files=list(files)), experiment(model=LORA, **sections)
    run = PastRun(
        "run", chosen, history, profile(method=method), metrics, None, None, tests, exports
    )
    return decide(run, metrics, rounds_left, grounds="")


def labels(*rows, **baselines):
    return {"tasks": scored(*rows, **baselines), "answer_form": "labels"}


@pytest.mark.parametrize(
    ("measured", "publish", "headline"),
    [
        (labels(180), True, "Better than its base. Ready to publish."),
        (labels(11), False, "No better than the commonest answer. Held back as undertrained."),
        (labels(44), False, "No better than the commonest answer. Held back as undertrained."),
        (labels(100, 170), False, "Worse than its base. Held back."),
        (labels(180) | RISEN, False, "Better than its base in part, worse in part."),
        (labels(120, few_shot=118), True, "Better than its base, but not than every baseline."),
        (labels(100, few_shot=170), True, "Its base does better when shown a few examples."),
        (labels(150, 149), True, "No clear gain over its base."),
        (labels(4, rows=4), True, "Too few rows to tell if it is better."),
        (labels(197, commonest=ROWS), True, "Better than its base."),
        (labels(20, commonest=ROWS), False, "No better than the commonest answer."),
        (labels(0, commonest=0), False, "No better than the commonest answer."),
    ],
)
def test_the_headline_goes_by_the_best_baseline(measured, publish, headline):
    found = verdict(measured)
    assert found.publish == publish and found.headline.startswith(headline)
    assert (found.tone == "good") == (headline.startswith("Better than its base."))


def test_a_reward_that_favours_the_commonest_answer_is_not_credited_to_a_prompted_base():
    (brevity,) = scored(150, 150, commonest=195).values()
    found = verdict({"tasks": scored(150, 149) | {"reward.py:brief": brevity}})
    assert found.headline.startswith("No clear gain over its base.")


def test_the_gain_is_given_over_the_best_baseline():
    said = verdict(labels(180, few_shot=100)).reasons[0]
    assert "0.9000 against 0.5000 for the base prompted with a few" in said and "+0.4000" in said


def test_a_metric_that_any_answer_satisfies_does_not_excuse_guessing():
    tasks = scored(ROWS, metric="valid_json", commonest=ROWS) | scored(30)
    assert not verdict({"tasks": tasks, "answer_form": "JSON"}).publish


def change_of(found):
    return shlex.split(found.diagnosis.command)[-1]


def test_an_undertrained_model_gets_a_higher_rate_then_more_steps_and_then_no_more():
    assert change_of(verdict(labels(11), train={"lr": 2e-4})) == "train.lr=0.001"
    assert change_of(verdict(labels(11))) == "train.steps=75"  # its rate was chosen for it
    assert change_of(verdict(labels(11), train={"lr": 1e-3})) == "train.steps=75"
    found = verdict(labels(11), steps=100, passes=4, train={"lr": 1e-3}).diagnosis
    assert found.kind == "not_learnt" and "not undertrained" in found.problem


def test_answers_that_do_not_stop_after_ample_training_are_not_blamed_on_its_length():
    found = verdict(labels(180), steps=100, passes=4, failing="stops", train={"lr": 1e-3})
    assert "1 fail “stops”" in found.reasons[0] and "do not stop" in found.diagnosis.problem


def test_the_cause_is_named_before_the_loss_and_the_drift_that_follow_from_it():
    looping = verdict({"tasks": scored(180), "drift": 3} | RISEN, failing="no loop")
    assert "repeat themselves" in looping.diagnosis.problem
    overflowed = verdict(labels(0) | {"loss": math.nan}, failing="no loop")
    assert overflowed.headline == "Its held-out loss is not finite. Held back."
    assert overflowed.diagnosis.kind == "not_finite"


def test_a_model_that_broke_tests_which_its_base_passes_is_not_simply_better():
    found = verdict({"tasks": scored(180)}, failing="no loop", objective="kto", base_passed=1)
    assert found.headline == "Better than its base in part, worse in part. Held back."
    assert change_of(found).startswith("train.lr=")


def test_preferences_are_not_expected_to_teach_a_model_to_stop():
    found = verdict({"tasks": scored(180)}, failing="stops", objective="kto").diagnosis
    assert found.kind == "failed_tests" and "Fine-tune the base" in found.remedy


def test_a_file_that_quantization_ruined_is_exported_without_it():
    file = CheckedFile(name="model-q4_k_m.gguf", variant="q4_k_m", engine="x", size=1, loss=9)
    found = verdict(labels(180), files=[file], export={"gguf": "q4_k_m"})
    assert not found.publish and change_of(found) == "export.gguf=[f16]"


def test_only_the_last_round_is_published_and_no_earlier_one_fails_the_run():
    assert not verdict(labels(180), rounds_left=1).publish
    assert not verdict(labels(11), rounds_left=1).fails_run(publishing=True)


ROW_COUNTS = st.integers(0, ROWS)
GATES = {
    "beats_base": st.booleans(),
    "beats_commonest": st.booleans(),
    "min_tests": st.sampled_from([0, 1]),
    "max_drift": st.just(1),
    "max_loss": st.just(1),
    "max_bits_per_byte": st.just(1),
}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.fixed_dictionaries(
        {
            "tasks": st.just({}) | st.builds(scored, ROW_COUNTS, ROW_COUNTS, few_shot=ROW_COUNTS),
            "loss": st.sampled_from([0.5, 0.5, 2, 9, math.nan, None]),
            "drift": st.sampled_from([0.01, 0.5, 3, math.nan, None]),
            "answer_form": st.sampled_from([None, "labels"]),
            "learnt_answers": st.booleans(),
        }
    ),
    st.fixed_dictionaries({}, optional=GATES),
    st.sampled_from([None, "stops", "exact"]),
    st.sampled_from([{"steps": 25}, {"steps": 100, "passes": 4, "train": {"lr": 1e-3}}]),
)
def test_whatever_was_measured_the_words_the_decision_and_the_diagnosis_agree(
    measured, gates, failing, length
):
    found = verdict(measured, failing=failing, gates=gates, **length)
    assert ("Ready to publish" in found.headline) == found.publish
    assert found.fails_run(publishing=True) != found.publish
    assert found.publish or (found.diagnosis and found.reasons)
    for words, gate in (("(?i)worse", "beats_base"), ("commonest", "beats_commonest")):
        if re.search(words, found.headline):
            assert found.diagnosis and (not found.publish or gates[gate] is False)
