import pytest

from fournee.training.data.misreadings import read_differently
from fournee.training.data.summary import DataSummary, SourceSummary, upgrade_shape
from fournee.training.settings.data import DataSettings
from tests.training.data.samples import write

EXCHANGE = "prompt and completion (prompt, completion)"


@pytest.mark.parametrize(
    ("table", "stored", "told"),
    [
        ("text,label\nT,spam", "plain text", "is now read as text and label (text, label)"),
        ("prompt,completion,label\nQ,A,up", EXCHANGE, "(prompt, completion, label)"),
        ("prompt,completion,label\nQ,A,keep", EXCHANGE, "is now asked about"),
        ("id,prompt,completion\n1,Q,A", EXCHANGE, None),
    ],
)
def test_a_run_is_told_if_its_file_is_now_read_otherwise(tmp_path, table, stored, told):
    source = SourceSummary(source="a.csv", place="local", shape=upgrade_shape(stored), rows=1)
    data = DataSettings(source=str(write(tmp_path / "a.csv", table)))
    sentence = read_differently(data, DataSummary.model_construct(sources=[source]))
    assert sentence is None if told is None else told in sentence
