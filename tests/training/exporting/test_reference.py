import numpy as np
import pytest
import torch

from fournee.training.data.store import write_store
from fournee.training.exporting.reference import ReferenceLoss, good_answers
from fournee.training.sample import Sample
from tests.tiny import tiny_model, tiny_tokenizer


def sample(prompt, answer):
    letter = tiny_tokenizer().convert_tokens_to_ids("a")
    return Sample(np.full(prompt + answer, letter), np.arange(prompt + answer) >= prompt)


def test_a_prompt_longer_than_all_the_room_still_has_its_answer_scored():
    model, long = tiny_model().eval(), sample(30, 20)
    reference = ReferenceLoss.of(model, tiny_tokenizer(), [long, long], tokens=8)
    ids = torch.as_tensor(long.ids[None, :38])
    labels = ids.masked_fill(torch.arange(38) < 30, -100)
    assert len(reference.losses) == 8
    assert reference.loss == pytest.approx(model(input_ids=ids, labels=labels).loss.item())


def test_neither_a_rejected_answer_nor_a_bare_prompt_is_scored(tmp_path):
    prompts = write_store(tmp_path / "prompts", [sample(3, 0)], "chat", 64)
    pairs = write_store(tmp_path / "pairs", [sample(3, 2), sample(3, 5)], "chat", 64, "pairs")
    assert [len(good.ids) for good in good_answers([prompts, pairs])] == [5]
    assert good_answers([prompts]) is None
