import math

import numpy as np
import pytest
from scipy.stats import binomtest

from fournee.training.evaluation.results.intervals import (
    Comparison,
    LossPart,
    mean_interval,
    paired,
    paired_losses,
)

TRIALS = 1000


def right_or_wrong(gains, losses, both):
    def draw(random, rows):
        cell = random.choice(4, rows, p=[gains, losses, both, 1 - gains - losses - both])
        return np.isin(cell, (0, 2)) * 1.0, np.isin(cell, (1, 2)) * 1.0

    return draw, gains - losses


def graded(random, rows):
    ease = random.beta(2, 5, rows)
    return 0.7 * ease + 0.3 * random.beta(0.5, 2, rows), 0.7 * ease + 0.3 * random.beta(1, 9, rows)


WORLDS = {
    "no difference": right_or_wrong(0.2, 0.2, 0.3),
    "a large gain": right_or_wrong(0.5, 0.05, 0.2),
    "rarely right": right_or_wrong(0.03, 0.0, 0.0),
    "a few gains": right_or_wrong(0.12, 0.0, 0.5),
    "nearly perfect": right_or_wrong(0.95, 0.0, 0.0),
    "graded": (graded, 0.3 * (0.2 - 0.1)),
    "skewed": (lambda random, rows: (random.lognormal(0, 1, rows), np.ones(rows)), math.e**0.5 - 1),
}


@pytest.mark.parametrize("rows", [30, 300])
@pytest.mark.parametrize("world", WORLDS)
def test_the_interval_covers_the_truth(world, rows):
    (draw, truth), random = WORLDS[world], np.random.default_rng(0)
    found = [paired(*(side.tolist() for side in draw(random, rows))) for _ in range(TRIALS)]
    coverage = np.mean([one.low <= truth <= one.high for one in found])
    print(f"{world}, {rows} rows: {coverage:.1%}")
    assert coverage >= 0.93


@pytest.mark.parametrize("rows", [30, 300])
def test_the_interval_of_a_loss_covers_the_truth_though_rows_differ_in_length(rows):
    random, covered = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        tokens = np.ceil(random.lognormal(3, 0.8, rows))
        base = tokens * random.gamma(9, 0.3, rows)
        tuned = base + tokens * random.normal(-0.1, 0.3, rows)
        parts = np.array_split(np.arange(rows), min(32, rows))
        sides = ([LossPart(n[p].sum(), tokens[p].sum(), 1) for p in parts] for n in (tuned, base))
        found = paired_losses(*sides, items=rows)
        covered += found.low <= -0.1 <= found.high
    print(f"loss, {rows} rows: {covered / TRIALS:.1%}")
    assert covered / TRIALS >= 0.93


@pytest.mark.parametrize("images", [8, 40])
def test_the_interval_covers_the_truth_though_questions_on_an_image_fail_together(images):
    random, covered = np.random.default_rng(0), []
    for _ in range(TRIALS // 4):
        clusters = np.repeat(np.arange(images), random.integers(1, 20, images))
        values = (random.random(len(clusters)) < random.beta(0.7, 0.3, images)[clusters]) * 1.0
        bases = (random.random(len(clusters)) < 0.5) * 1.0
        found = (paired(values.tolist(), bases.tolist(), own) for own in (clusters.tolist(), ()))
        covered.append([one.low <= 0.2 <= one.high for one in found])
    by_image, by_row = np.mean(covered, 0)
    assert by_image >= 0.93 > by_row


def test_many_questions_on_a_handful_of_images_get_no_interval():
    assert not paired([1] * 50, [0] * 50, list("abcde") * 10).has_interval


def test_with_many_rows_the_interval_is_the_usual_one():
    low, high = mean_interval([0.0, 1.0] * 5000, scale=1)
    assert (high - low) / 2 == pytest.approx(1.96 * 0.5 / 100, rel=0.01)


def test_pairing_shows_a_small_steady_gain_among_rows_that_differ_widely():
    bases = np.random.default_rng(0).uniform(0, 0.9, 30)
    assert paired((bases + 0.01).tolist(), bases.tolist()).outcome == "better"
    assert paired(bases.tolist(), (bases + 0.01).tolist()).outcome == "worse"


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("score", [1, 0.7, 30])
def test_a_handful_of_rows_gets_no_interval(rows, score):
    found = paired([score] * rows, [0] * rows)
    assert (found.low, found.high, found.interval, found.outcome) == (None, None, "–", "unclear")
    assert found.rows_needed() is None and found.least_gain == -math.inf
    assert Comparison.model_validate_json(found.model_dump_json()) == found


def test_the_loss_on_one_row_gets_no_interval():
    found = paired_losses([LossPart(5.0, 10, 30)], [LossPart(20.0, 10, 30)], items=1)
    assert not found.has_interval and found.outcome == "unclear"


def test_rows_on_which_two_models_agree_do_not_prove_them_equal():
    found = paired([0] * 9, [0] * 9)
    assert found.outcome == "unclear" and found.low < -0.2 and found.high > 0.2


@pytest.mark.parametrize("rows", [6, 7, 12, 22, 200])
def test_right_or_wrong_scores_claim_no_gain_that_an_exact_test_refuses(rows):
    for losses in range(0, rows // 3, 1 + rows // 20):
        for wins in range(losses + 1, rows - losses + 1):
            same = [0] * (rows - wins - losses)
            found = paired([1] * wins + [0] * losses + same, [0] * wins + [1] * losses + same)
            if found.outcome == "better":
                assert 0.002 < binomtest(wins, wins + losses).pvalue <= 0.05
                break
        else:
            assert binomtest(rows - losses, rows).pvalue > 0.01


def test_the_rows_needed_are_not_guessed_from_a_few_and_are_always_more_than_were_used():
    assert paired([1] * 5 + [0] * 3, [0] * 8).rows_needed() is None
    random = np.random.default_rng(0)
    found = [paired(random.lognormal(0, 1, 20).tolist(), [1.2] * 20) for _ in range(100)]
    needed = [one.rows_needed()[0] for one in found if one.outcome == "unclear"]
    assert needed and min(needed) >= 40


def test_the_rows_that_are_said_to_be_needed_settle_the_question():
    values, bases = [1] * 6 + [0] * 24, [0] * 6 + [1] * 3 + [0] * 21
    rows, gap = paired(values, bases).rows_needed()
    assert gap == pytest.approx(0.1) and 200 < rows < 600
    assert paired(values * (rows // 30), bases * (rows // 30)).outcome == "better"


def test_a_lower_loss_is_better_and_one_that_is_not_finite_is_never():
    bases = [LossPart(20.0 + n, 10, 30) for n in range(12)]
    assert (
        paired_losses([p._replace(nats=p.nats - 5) for p in bases], bases, 12).outcome == "better"
    )
    assert paired_losses([p._replace(nats=math.nan) for p in bases], bases, 12).outcome == "unclear"
