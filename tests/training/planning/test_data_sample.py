import csv
import gzip
import json
import random

import pyarrow as pa
import pytest
from pyarrow import parquet

from fournee.training.planning import data_sample
from fournee.training.settings.data import DataSettings

ROWS = 8000


@pytest.fixture(scope="module")
def rows():
    draw = random.Random(0)
    return [
        {"prompt": draw.randbytes(100).hex(), "completion": draw.randbytes(300).hex()}
        for _ in range(ROWS)
    ]


def write(path, rows):
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    else:
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(gzip.compress(lines, 1) if path.suffix == ".gz" else lines)


@pytest.mark.parametrize(
    "names",
    [["a.jsonl"], ["a.jsonl.gz"], ["a.json"], ["a.csv"], ["a.parquet"], ["a.parquet", "b.parquet"]],
)
def test_the_size_of_a_source_is_told_from_its_head(tmp_path, monkeypatch, rows, names):
    monkeypatch.setattr(data_sample, "_BYTES_READ", 2**21)
    for name in names:
        write(tmp_path / name, rows)
    whole = DataSettings(source=str(tmp_path), validation_size=0, test_size=0)
    size = data_sample.sampled_size(whole, tokenizer=None)
    assert size.samples == pytest.approx(ROWS * len(names), rel=0.05)
    assert size.tokens / size.samples == pytest.approx(800 / 4, rel=0.01)


@pytest.mark.parametrize(("learn_from", "samples"), [(None, 50), ("labels", 100)])
def test_a_pair_is_one_sample_of_both_sides_tokens(tmp_path, learn_from, samples):
    pairs = [{"prompt": f"{n:040}", "chosen": "a" * 40, "rejected": "b" * 40} for n in range(50)]
    write(tmp_path / "a.jsonl", pairs)
    whole = {"validation_size": 0, "test_size": 0, "max_length": 30, "learn_from": learn_from}
    size = data_sample.sampled_size(DataSettings(source=str(tmp_path), **whole), tokenizer=None)
    assert (size.learn_from, size.samples, size.tokens) == (learn_from or "pairs", samples, 2000)


@pytest.mark.parametrize(
    ("given", "context", "length"),
    [({}, 8192, 5000), ({}, 4096, 4096), ({"max_length": 99}, 8192, 99)],
)
def test_long_chats_are_billed_at_the_length_that_they_will_get(tmp_path, given, context, length):
    write(
        tmp_path / "a.jsonl", [{"prompt": f"{n:040}", "completion": "a" * 19_960} for n in range(9)]
    )
    data = DataSettings(source=str(tmp_path), validation_size=0, test_size=0, **given)
    size = data_sample.sampled_size(data, None, context)
    assert (size.max_length, size.tokens) == (length, 9 * length)


def test_a_classifiers_labels_are_counted_and_each_is_held_out(tmp_path):
    write(path := tmp_path / "a.csv", [{"text": f"t {n}", "label": n % 77} for n in range(770)])
    size = data_sample.sampled_size(DataSettings(source=str(path)), None)
    assert (size.labels, size.samples) == (77, 616)
