import logging

import pytest

from fournee.training.display import progress
from fournee.training.evaluation import cached_model
from fournee.training.evaluation.cached_model import CachedModel
from tests.tiny import tiny_model, tiny_tokenizer

PROMPTS = [[5, 6, number] for number in range(7, 12)]


def test_progress_is_shown_only_for_answers_that_are_written(tmp_path, monkeypatch, caplog):
    def answers(prompts, load):
        return CachedModel("Base", load, tiny_tokenizer(), list, tmp_path).answers(prompts, 2)

    shown = []
    monkeypatch.setattr(cached_model, "_CHUNK", 2)
    answers(PROMPTS[:2], tiny_model)
    monkeypatch.setattr(progress, "listeners", [shown.append])
    written = answers(PROMPTS, tiny_model)
    assert (shown[0].done, shown[-1].done) == (2, 5)

    shown.clear()
    caplog.clear()
    with caplog.at_level(logging.INFO, "fournee"):
        assert answers(PROMPTS, lambda: pytest.fail("It was loaded.")) == written
    assert shown == caplog.records == []
