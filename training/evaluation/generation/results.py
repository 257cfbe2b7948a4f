"""generations.json. Reading it needs no torch."""

from ...disk.stored import Record, StoredRecord


class Check(Record):
    name: str
    passed: bool
    problem: str = ""


class MarkedAnswer(Record):
    """One model's answer to one test."""

    text: str
    passed: bool
    checks: list[Check]


class GenerationOutcome(Record):
    """One test, as the base model and the trained one answered it."""

    prompt: str
    reference: str | None = None  # the data's own answer to a held-out prompt
    seen_in_training: bool = False
    base: MarkedAnswer
    tuned: MarkedAnswer


class Scored(Record):
    prompt: str
    text: str
    reward: float


class Round(Record):
    """What the model sampled after `number` rounds of training on its own best answers."""

    number: int
    sampled: int
    valid: int
    distinct: int  # among the valid
    kept: int
    mean_reward: float | None  # of the valid
    kept_reward: float | None
    best: list[Scored]


class Generations(StoredRecord):
    export: str | None = None  # a digest of the model that was tested
    total: int = 0
    passed: int = 0
    base_passed: int = 0
    held_out: bool = False  # the prompts come from the held-out data, not from the user
    max_new_tokens: int | None = None  # the room that each answer had
    tests: list[GenerationOutcome] = []
    rounds: list[Round] = []
