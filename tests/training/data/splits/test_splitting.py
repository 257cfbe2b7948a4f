import random
import re
from collections import Counter

import pytest

from fournee.training.data.splits.classes import read_labels
from fournee.training.data.splits.download import gather_rows
from fournee.training.data.splits.rows import read_rows
from fournee.training.data.summary import SPLITS
from fournee.training.errors import UserError
from fournee.training.settings.data import DataSettings
from tests.training.data.samples import gather, numbered, write


def labelled(folder, counts):
    records = [
        {"text": f"ticket {n} of {label}", "label": label}
        for label, count in counts.items()
        for n in range(count)
    ]
    return write(folder / "a.jsonl", records)


def counts_by_split(folder):
    return [Counter(row.answer for row in read_rows(folder, split)) for split in SPLITS]


@pytest.mark.parametrize(
    ("count", "held_out"), [(30, [3, 6]), (100, [10, 20]), (440, [30, 40]), (2000, [100, 100])]
)
def test_small_data_holds_out_a_larger_share(tmp_path, count, held_out):
    summary = gather(tmp_path / "rows", write(tmp_path / "a.jsonl", numbered(count)))
    assert (list(summary.rows.values())[1:], summary.shortages) == (held_out, [])


def test_too_few_rows_are_told_how_many_they_need(tmp_path):
    (shortage,) = gather(tmp_path / "a", write(tmp_path / "a.jsonl", numbered(20))).shortages
    needed = int(re.search(r"That needs (\d+) prompts", shortage)[1])
    assert not gather(tmp_path / "b", write(tmp_path / "b.jsonl", numbered(needed))).shortages


@pytest.mark.parametrize("seed", range(5))
def test_every_label_is_in_every_split_in_about_its_share(tmp_path, seed):
    draw = random.Random(seed)
    counts = {f"l{n}": draw.choice([4, 5, 30, 200]) for n in range(draw.randint(2, 12))}
    summary = gather(tmp_path / "rows", labelled(tmp_path, counts), split_seed=seed)
    train, validation, test = counts_by_split(tmp_path / "rows")
    for label, count in counts.items():
        assert train[label] >= max(2, count / 2) and validation[label] and test[label]
        share = summary.rows["test"] / sum(counts.values())
        assert test[label] == pytest.approx(share * count, abs=2, rel=0.25)


def test_ten_rows_a_label_leave_eight_to_train_on(tmp_path):
    gather(tmp_path / "rows", labelled(tmp_path, dict.fromkeys(range(77), 10)))
    assert [set(c.values()) for c in counts_by_split(tmp_path / "rows")] == [{8}, {1}, {1}]


def test_a_rare_label_is_trained_on_and_the_rows_that_it_lacks_are_counted(tmp_path):
    summary = gather(tmp_path / "a", labelled(tmp_path, {"a": 50, "b": 50, "c": 1, "d": 3}))
    train = counts_by_split(tmp_path / "a")[0]
    assert (train["c"], train["d"]) == (1, 2)
    assert re.search(r"'c', 'd'\. Each label needs 4 rows.* add at least 4\.", summary.shortages[0])


def test_a_given_size_is_kept_and_still_stratified(tmp_path):
    source = labelled(tmp_path, {"a": 90, "b": 5, "c": 5})
    summary = gather(tmp_path / "rows", source, test_size=3, validation_size=2)
    assert summary.rows == {"train": 95, "validation": 2, "test": 3}
    assert set(counts_by_split(tmp_path / "rows")[2]) == {"a", "b", "c"}


def test_a_run_of_an_earlier_edition_keeps_its_split(tmp_path):
    settings = DataSettings(source=str(labelled(tmp_path, {"a": 90, "b": 10}))).under(3)
    summary = gather_rows(settings, tmp_path / "rows")
    assert (list(summary.rows.values()), summary.digest) == (
        [90, 5, 5],
        "61f484e072e7b95db2c25775748f81af7bd326d328617c00fe184266bf288f25",
    )
    assert read_labels(tmp_path / "rows", settings) == ("a", "b")


@pytest.mark.parametrize(
    ("answer", "given", "labels"),
    [
        (lambda n: ["yes", "no", "it depends"][n % 3], None, ("it depends", "no", "yes")),
        (lambda n: [404, 500][n % 2], None, ("404", "500")),
        (lambda n: [404, 500][n % 2], False, ()),
        (lambda n: "ABCD"[n % 4], None, ()),
        (lambda n: "AB"[n % 2], True, ("A", "B")),
        (lambda n: f'{{"size": {n % 3}}}', None, ()),
        (lambda n: 7 * (n % 30), None, ()),
        (lambda n: "unknown" if n % 2 else f"town {n}", None, ()),
    ],
)
def test_answers_are_labels_if_they_are_a_closed_set(tmp_path, answer, given, labels):
    records = [{"question": f"q{n}", "answer": answer(n)} for n in range(90)]
    settings = DataSettings(source=str(write(tmp_path / "a.jsonl", records)), classification=given)
    gather_rows(settings, tmp_path / "rows")
    assert read_labels(tmp_path / "rows", settings) == labels


def test_declared_labels_that_are_none_are_refused(tmp_path):
    with pytest.raises(UserError, match="all rows have the same answer"):
        gather(tmp_path / "rows", labelled(tmp_path, {"a": 9}), classification=True)


def test_the_test_split_of_small_data_counts_prompts_and_not_their_answers(tmp_path):
    records = [{"prompt": f"q{n}", "completion": f"a{n} {k}"} for n in range(250) for k in range(3)]
    gather(tmp_path / "rows", write(tmp_path / "a.jsonl", records))
    assert len({row.prompt for row in read_rows(tmp_path / "rows", "test")}) == 40
