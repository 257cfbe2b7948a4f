"""Prompts, rewards and a teacher that a tiny model can learn from in a few steps."""

import json

from fournee.training import Trainer, load_tokens
from tests.tiny import chats, tiny_model, tiny_tokenizer

REWARDS = """
import time

def letters(answer, row):
    return sum(letter in row["wanted"] for letter in answer) / max(1, len(answer))

def sometimes(answer, row):
    return len(answer) * (row["number"] % 2)

def fragile(answer, row):
    if row["number"] == 1:
        raise KeyError("no such key")
    if row["number"] == 2:
        time.sleep(60)
    return float("nan") if row["number"] == 3 else len(answer)
"""


def prepare(folder, rows=12):
    """Writes the rewards, a teacher, and the tokenized prompts."""
    (folder / "rewards.py").write_text(REWARDS)
    lively(0.3, hidden_size=48).save_pretrained(folder / "teacher")
    tiny_tokenizer().save_pretrained(folder / "teacher")
    records = (
        {"messages": chat[:1], "number": number, "wanted": "aeiou"}
        for number, chat in enumerate(chats(rows))
    )
    (folder / "prompts.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return prompts_in(folder)


def prompts_in(folder):
    settings = {"learn_from": "prompts", "validation_size": 0, "test_size": 0, "max_length": 128}
    return load_tokens(folder / "prompts.jsonl", tiny_tokenizer(), cache=folder, **settings).train


def lively(spread=0.1, **changes):
    """Its answers end at different times, and some are cut off."""
    model = tiny_model(initializer_range=spread, **changes)
    model.generation_config.eos_token_id = [2, *range(200, 240)]
    return model


def trainer_of(data, model=None, held_out=None, hardware=None, sampling=None, **settings):
    usual = {
        "steps": 4,
        "batch_size": 3,
        "lr": 1e-2,
        "eps": 1e-4,
        "sampling": {"group_size": 4, "max_new_tokens": 8, **(sampling or {})},
        "hardware": {"device": "cpu", **(hardware or {})},
    }
    return Trainer(model or lively(), data, held_out, **usual | settings)


def train(*given, **settings):
    trainer = trainer_of(*given, **settings)
    trainer.summary, trainer.model = trainer.train(), trainer.engine.model
    return trainer
