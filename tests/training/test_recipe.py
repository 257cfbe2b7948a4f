"""The default length and batch follow the size of the data."""

import pytest

from fournee.training.batching.order import count_steps
from fournee.training.recipe import searches_lr, settle
from fournee.training.settings.model import ModelSettings
from fournee.training.settings.train import TrainSettings

MODEL = ModelSettings(name="a/model")


def settled(examples, model=MODEL, edition=4, kind="answers", **train):
    recipe = settle(TrainSettings(**train).under(edition), model, 100, kind, examples=examples)
    return recipe.batch_size, recipe.passes, count_steps(recipe, examples, 100 * examples, 10**6)


@pytest.mark.parametrize(
    ("examples", "expected"),
    [
        (14, (2, 15, 105)),
        (100, (4, 4, 100)),
        (370, (8, 4, 185)),
        (2000, (16, 2, 250)),
        (3200, (16, 1, 200)),
        (10**6, (16, 1, 62_500)),
    ],
)
def test_small_data_is_repeated_in_smaller_batches_and_large_data_gets_one_epoch(
    examples, expected
):
    assert settled(examples) == expected


@pytest.mark.parametrize("given", [{}, {"kind": "pairs"}, {"rewards": ["exact_match"]}])
def test_any_ten_examples_or_more_get_a_hundred_steps(given):
    assert min(settled(examples, **given)[2] for examples in range(10, 4000, 3)) >= 100


@pytest.mark.parametrize(
    ("examples", "labels", "epochs"), [(370, 8, 8), (616, 77, 8), (1600, 2, 2), (9000, 77, 1)]
)
def test_a_classifier_repeats_small_data_more(examples, labels, epochs):
    assert settle(TrainSettings(), MODEL, 100, examples=examples, labels=labels).passes == epochs


def test_only_a_fine_tune_on_labelled_texts_gets_word_dropout():
    def rate(model=MODEL, edition=4, labels=8, has_images=False):
        train = TrainSettings().under(edition)
        return settle(train, model, 100, "answers", None, 370, labels, has_images).word_dropout

    assert rate() == 0.2
    assert rate(labels=0) == rate(has_images=True) == rate(edition=2) == rate(model=None) == 0


def test_what_is_given_is_kept_and_the_batch_does_not_depend_on_the_length():
    assert settled(370, steps=7) == (8, None, 7)
    assert settled(370, passes=1) == (8, 1, 47)
    assert settled(370, batch_size=32) == (32, 9, 105)


def test_an_earlier_edition_a_new_model_and_a_program_keep_their_defaults():
    assert settled(370, edition=3) == settled(370, model=None) == (16, 1, 24)
    assert settled(370, ModelSettings(depth=2))[:2] == (16, None)


@pytest.mark.parametrize(
    ("train", "searched"),
    [
        (TrainSettings(), True),
        (TrainSettings(teacher="a/b", distill={"answers": "data"}), True),
        (TrainSettings(lr=2e-5), False),
        (TrainSettings().under(3), False),
        (TrainSettings(objective="dpo"), False),
        (TrainSettings(teacher="a/b"), False),
        (TrainSettings(rewards=["exact_match"]), False),
        (TrainSettings(objective="own.py:Own"), False),
    ],
)
def test_the_lr_is_searched_only_where_a_trial_can_judge_it(train, searched):
    assert searches_lr(train, MODEL, train.algorithm) == searched
