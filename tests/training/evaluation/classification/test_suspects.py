import random

import numpy as np

from fournee.training.evaluation.classification.suspects import find_suspects
from fournee.training.evaluation.held_out.examples import EvalExample
from fournee.training.evaluation.results.answers import EvalRow

TEXTS = {"billing": "charged twice for", "delivery": "where is parcel", "damage": "crushed cake"}


def example(number, text, label):
    prompt = f"{text} {1000 + 37 * number}"
    row = EvalRow(key=prompt, where=f"line {number}", prompt=prompt, reference=label, fields={})
    return EvalExample(row, [], None, label)


def test_a_model_that_always_guesses_one_label_makes_no_correct_row_a_suspect():
    labels = list(TEXTS)
    examples = [example(n, TEXTS[labels[n % 3]], labels[n % 3]) for n in range(60)]
    examples[7] = example(7, TEXTS["damage"], "billing")
    found = find_suspects(examples, labels, lambda asked: np.tile([0.4, 0.3, 0.3], (len(asked), 1)))
    assert [(one.where, one.suggestion) for one in found] == [("line 7", "damage")]


def test_a_tfidf_that_only_guesses_makes_hardly_any_suspects():
    draw, labels = random.Random(0), list(TEXTS)
    texts = (" ".join(f"w{draw.randrange(200)}" for _ in range(6)) for _ in range(60))
    examples = [example(n, text, labels[n % 3]) for n, text in enumerate(texts)]

    def knowing(asked):
        return np.eye(3)[[labels.index(one.label) for one in asked]]

    assert len(find_suspects(examples, labels, knowing)) <= 2
