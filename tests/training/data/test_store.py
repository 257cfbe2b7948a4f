import json
import random

import numpy as np

from fournee.training.data.store import TokenStore, write_store
from fournee.training.sample import Sample


def samples(count):
    return [Sample(np.arange(3) + n, np.ones(3, bool)) for n in range(count)]


def test_a_store_of_the_first_format_opens_with_the_digest_of_a_new_one(tmp_path):
    digest = "afa3a7aa64c5882ef21afa34cebec7ebd2614e6e1a7b92851e429bf9a2ff517f"
    new = write_store(tmp_path, samples(3), "chat", 8)
    assert json.loads((tmp_path / "store.json").read_text())["format"] == 2
    header = {"format": 1, "kind": "chat", "max_length": 8, "digest": digest}
    (tmp_path / "store.json").write_text(json.dumps(header))
    for store in (new, TokenStore(tmp_path)):
        assert (store.digest, store.learn_from) == (digest, "answers")
        assert (store.rows.tolist(), store.labels.all()) == ([0, 1, 2], True)


def test_a_pair_is_one_row_with_its_chosen_side_first(tmp_path):
    store = write_store(tmp_path, samples(4), "chat", 8, "pairs")
    assert (store.rows.tolist(), store.labels.tolist()) == ([0, 0, 1, 1], [True, False] * 2)


def test_rare_labels_and_long_rows_come_back_across_batches(tmp_path):
    draw = random.Random(0)
    rows = np.cumsum([0] + [draw.random() > 0.001 for _ in range(4999)]).tolist()
    labels = [draw.random() > 0.0005 for _ in rows]
    store = write_store(tmp_path, samples(5000), "chat", 8, "labels", labels, rows)
    assert (store.rows.tolist(), store.labels.tolist()) == (rows, labels)
    assert store.digest != write_store(tmp_path, samples(5000), "chat", 8, "labels").digest
