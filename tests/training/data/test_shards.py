import itertools

import pytest

from fournee.training.data import shards
from fournee.training.data.splits import download, reading
from fournee.training.data.tokens import tokenizing
from fournee.training.data.tokens.tokenizer import fit_tokenizer
from fournee.training.settings.data import DataSettings
from tests.tiny import CHATML
from tests.training.data.known_templates import tokenizer_with
from tests.training.data.samples import numbered, write


class Crash(BaseException):
    pass


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Two sources, with every kind of row that is left out, in shards of two small batches."""
    monkeypatch.setattr(reading, "_BATCH_ROWS", 7)
    monkeypatch.setattr(tokenizing, "_BATCH_BYTES", 900)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1500)
    monkeypatch.setattr(shards, "flush_to_disk", lambda path: None)
    odd = [{"prompt": "alone"}, {"prompt": "long " * 99, "completion": "a"}, *numbered(2)]
    write(tmp_path / "in/0.jsonl", numbered(20) + odd)
    write(tmp_path / "in/1.jsonl", odd + numbered(20, "more"))
    small = write(tmp_path / "b.jsonl", numbered(30, "small"))
    mix = [
        {"source": str(tmp_path / "in"), "weight": 1},
        {"source": str(small), "weight": 1, "limit": {"rows": 17}},
    ]
    return DataSettings(mix=mix, on_bad_row="skip", max_length=64, validation_size=3, test_size=3)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def batches_run(build, folder, crash_at=None):
    """The crash comes after a batch is written, and before the log hears of it."""
    calls, note = itertools.count(1), shards.ShardLog.note

    def counted(self, written):
        if next(calls) == crash_at:
            raise Crash
        note(self, written)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards.ShardLog, "note", counted)
        build(folder)
    return next(calls) - 1


@pytest.mark.parametrize("stage", ["download", "tokenize"])
def test_a_crash_at_any_batch_costs_one_shard_and_changes_no_byte(tmp_path, settings, stage):
    download.gather_rows(settings, tmp_path / "rows")
    tokenizer = tokenizer_with(CHATML)
    fit_tokenizer(tokenizer, settings, "chat")

    def build(folder):
        if stage == "download":
            return download.gather_rows(settings, folder)
        return tokenizing.tokenize_rows(tmp_path / "rows", tokenizer, settings, folder)

    total = batches_run(build, tmp_path / "unbroken")
    assert total > 8
    for crash_at in range(1, total + 1):
        folder = tmp_path / str(crash_at)
        with pytest.raises(Crash):
            batches_run(build, folder, crash_at)
        assert batches_run(build, folder) <= total - crash_at + 4
        assert contents(folder) == contents(tmp_path / "unbroken")
