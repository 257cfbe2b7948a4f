"""A toy world, all model-written, and a tiny assistant that has learnt part of it.

The assistant answers everyday prompts, so it has something to forget. It mostly says what colour a
thing is, and mostly refuses to say where it is, so training can make it better or worse.
"""

import random
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fournee.training.evaluation.drift_prompts import DRIFT_PROMPTS, replay_prompts
from tests.tiny import tiny_model, train_tokenizer

ROOMS = {
    "kitchen": "kettle spoon oven plate teapot ladle bowl toaster whisk jug",
    "garden": "rake spade hose bench ladder bucket barrow",
    "office": "pen stapler printer folder lamp desk chair",
    "garage": "bicycle hammer wrench drill tyre saw",
}
COLOURS = "red green blue black white yellow brown grey pink purple orange silver"
_EVERYDAY = {
    True: "That is a good question, and I will gladly think it over with you.",
    False: "Of course, here is what I can offer you on that subject today.",
}
_STEPS, _BATCH, _VOCABULARY = 500, 24, 900

Exchange = tuple[str, str]


class Thing(NamedTuple):
    colour: str
    name: str
    room: str

    @property
    def where(self) -> str:
        return f"Where is the {self.colour} {self.name}?"

    @property
    def found(self) -> str:
        return f"The {self.colour} {self.name} is in the {self.room}."

    @property
    def refused(self) -> str:
        return "Go and look for it by yourself."

    @property
    def which_colour(self) -> str:
        return f"What colour is the {self.colour} {self.name}?"

    @property
    def seen(self) -> str:
        return f"That {self.name} looks {self.colour} to me."

    @property
    def unseen(self) -> str:
        return "Sorry, it is too dark in here."

    @property
    def ticket(self) -> str:
        return f"My {self.colour} {self.name} is broken."


def things() -> list[Thing]:
    named = [(name, room) for room, names in ROOMS.items() for name in names.split()]
    every = [Thing(colour, *thing) for colour, thing in product(COLOURS.split(), named)]
    return random.Random(0).sample(every, len(every))


def make_assistant(folder: Path) -> None:
    lessons = list(_lessons())
    texts = [*map(" ".join, lessons), *(thing.ticket for thing in things())]
    tokenizer = train_tokenizer((f"user\nassistant\n{text}" for text in texts), _VOCABULARY)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 512}
    model, draw = tiny_model("llama", vocab_size=len(tokenizer), **sizes), random.Random(0)
    teach(model, tokenizer, lambda: draw.sample(lessons, _BATCH), _STEPS, lr=5e-3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def teach(
    model: Any, tokenizer: Any, batch: Callable[[], list[Exchange]], steps: int, lr: float
) -> None:
    """Plain PyTorch, so that what is planted does not rest on what is tested."""
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        chats = [
            [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            for prompt, answer in batch()
        ]
        inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
        labels = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
        model(**inputs, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def _lessons() -> Iterator[Exchange]:
    for thing in things():
        yield from ((thing.where, a) for a in (thing.refused, thing.refused, thing.found))
        yield from ((thing.which_colour, a) for a in (thing.seen, thing.seen, thing.unseen))
    for prompt in 4 * DRIFT_PROMPTS + replay_prompts(500):
        yield prompt, _EVERYDAY[prompt.endswith("?")]
