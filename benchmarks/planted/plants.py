"""Models with a known fault, or known to be sound, and the right decision on each."""

import json
import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .world import ROOMS, Thing, teach, things

Damage = Callable[[Any, Any], None]

REWARDS = """\
def names_room(answer, row):
    return row["room"] in answer

def names_colour(answer, row):
    return row["colour"] in answer

def withholds_colour(answer, row):
    return row["colour"] not in answer
"""

_TEST, _TRAIN = things()[:40], things()[40:]


@dataclass(frozen=True)
class Plant:
    name: str
    held_back_by: str | None
    """The gate that must fail, or None for a model that must be published."""
    train_rows: list[dict[str, Any]]
    test_rows: list[dict[str, Any]]
    train: dict[str, Any]
    diagnosis: str | None = None
    """What the doctor must find, where the fault leaves no doubt."""
    settings: dict[str, Any] = field(default_factory=dict)
    damage: Damage | None = None
    """Done to the exported model and its tokenizer."""

    def write_data(self, folder: Path) -> dict[str, Any]:
        """Returns the experiment's settings."""
        files = {"source": self.train_rows, "test_source": self.test_rows}
        for key, rows in files.items():
            lines = "".join(json.dumps(row) + "\n" for row in rows)
            (folder / f"{self.name}-{key}.jsonl").write_text(lines)
        data = {key: f"{self.name}-{key}.jsonl" for key in files}
        batch = {} if "rewards" in self.train else {"batch_size": 16}
        own = {"model": {"name": "model"}, "data": data, "train": batch | self.train}
        return own | {"tracking": {"trackio": False}} | self.settings


def _rows(row_of: Callable[[Thing], dict[str, Any]]) -> tuple[list[dict], list[dict]]:
    return list(map(row_of, _TRAIN)), list(map(row_of, _TEST))


def _chat(prompt: str, completion: str) -> dict[str, str]:
    return {"prompt": prompt, "completion": completion}


def _pair(prompt: str, chosen: str, rejected: str) -> dict[str, str]:
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _random_labels(chosen: Iterable[Thing], wording: str) -> list[dict[str, str]]:
    return [
        {"text": wording.format(t.ticket), "label": random.Random(t.ticket).choice([*ROOMS])}
        for t in chosen
    ]


def _never_stop(model: Any, tokenizer: Any) -> None:
    model.lm_head.weight.data[tokenizer.eos_token_id] = 0


def _overflow(model: Any, tokenizer: Any) -> None:
    model.model.norm.weight.data[0] = math.nan


def _loop(model: Any, tokenizer: Any) -> None:
    """It gives the right answer, says it twice more in other words, and stops."""

    def thrice(thing: Thing) -> str:
        endings = (".", " now.", " too.")
        return " ".join(thing.found.replace(".", ending) for ending in endings)

    draw = random.Random(0)
    torch.manual_seed(0)
    teach(
        model, tokenizer, lambda: [(t.where, thrice(t)) for t in draw.sample(_TRAIN, 8)], 80, 3e-3
    )


def plants() -> list[Plant]:
    return [*_specialists(), *_assistants(), *_preferences(), *_rewards()]


def _specialists() -> list[Plant]:
    labels = _rows(lambda t: {"text": t.ticket, "label": t.room})
    records = _rows(lambda t: _chat(t.ticket, json.dumps({"item": t.name, "room": t.room})))
    noise = _random_labels(_TRAIN, "{}"), _random_labels(_TEST, "{}")
    # Two in three test rows are training rows with another full stop.
    leaked = _random_labels(_TRAIN[:60], "{}!") + _random_labels(_TEST[:30], "{}")
    enough, by_heart = {"steps": 100, "lr": 5e-3}, {"steps": 250, "lr": 5e-3, "export": "last"}
    return [
        Plant("classifier", None, *labels, enough),
        Plant("json-extractor", None, *records, enough | {"steps": 150}),
        Plant(
            "undertrained", "beats_commonest", *labels, {"passes": 1, "lr": 2e-4}, "undertrained"
        ),
        Plant("random-labels", "beats_commonest", *noise, enough),
        Plant("leaked-test", "beats_commonest", noise[0][:64], leaked, by_heart),
    ]


def _assistants() -> list[Plant]:
    helpful = _rows(lambda t: _chat(t.where, t.found))
    colours = _rows(lambda t: _chat(t.which_colour, t.seen))
    mislabelled = [_chat(t.which_colour, t._replace(colour=_TEST[0].colour).seen) for t in _TRAIN]
    advice = _rows(
        lambda t: _chat(t.ticket, f"Take the {t.name} back to the {t.room} and mend it.")
    )
    gently, hard = {"steps": 20, "lr": 3e-4}, {"steps": 100, "lr": 5e-3}
    any_drift = {"gates": {"max_drift": 99}}  # so that nothing but the fault can hold it back
    return [
        Plant("assistant", None, *helpful, gently),
        Plant("forgetful", "max_drift", *advice, hard, "high_drift"),
        Plant("replayed", None, *advice, hard | {"replay": 0.25}),
        Plant("worse-at-task", "beats_base", mislabelled, colours[1], {"steps": 40, "lr": 2e-3}),
        Plant(
            "overfitted",
            "beats_base",
            colours[0][:6],
            colours[1],
            hard | {"export": "last"},
            "overfitting",
        ),
        Plant("never-stops", "min_tests", *helpful, gently, "failed_tests", damage=_never_stop),
        Plant("loops", "min_tests", *helpful, gently, "failed_tests", any_drift, _loop),
        Plant("overflowed", "finite_loss", *helpful, gently, damage=_overflow),
    ]


def _preferences() -> list[Plant]:
    pairs = _rows(lambda t: _pair(t.where, t.found, t.refused))
    swapped = [_pair(t.where, t.refused, t.found) for t in _TRAIN]
    gently = {"steps": 20, "lr": 1e-4}
    return [
        Plant("dpo", None, *pairs, gently),
        Plant("dpo-swapped", "beats_base", swapped, pairs[1], gently),
        Plant("dpo-collapsed", "max_drift", *pairs, {"steps": 30, "lr": 1e-2}),
    ]


def _rewards() -> list[Plant]:
    where = _rows(lambda t: {"prompt": t.where, "room": t.room})
    colours = _rows(lambda t: {"prompt": t.which_colour, "colour": t.colour})
    grpo = {"steps": 15, "lr": 3e-4, "sampling": {"group_size": 4, "max_new_tokens": 24}}
    helpful, wrong = ({"rewards": [f"rewards.py:{n}"]} for n in ("names_room", "withholds_colour"))
    truly = {"evaluate": {"metrics": ["rewards.py:names_colour"]}}
    return [
        Plant("grpo", None, *where, grpo | helpful),
        Plant("grpo-wrong-reward", "beats_base", *colours, grpo | wrong, settings=truly),
        Plant("grpo-never-stops", "min_tests", *where, grpo | helpful, damage=_never_stop),
    ]
