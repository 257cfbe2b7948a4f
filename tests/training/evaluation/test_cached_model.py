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


def test_a_large_batch_spans_chunks_and_changes_no_answer(tmp_path, monkeypatch):
    def answers(batch_size):
        model = CachedModel("Base", tiny_model, tiny_tokenizer(), list, tmp_path / str(batch_size))
        return model.answers(PROMPTS, 4, temperature=1, batch_size=batch_size)

    def answer_requests(model, tokenizer, requests, *how):
        sizes.append(len(requests))
        return real(model, tokenizer, requests, *how)

    sizes, real = [], cached_model.answer_requests
    monkeypatch.setattr(cached_model, "_CHUNK", 2)
    monkeypatch.setattr(cached_model, "answer_requests", answer_requests)
    assert answers(1) == answers(None)
    assert sizes == [2, 2, 1, 5]
