"""Which weights of a model a run trains, as its checkpoints record it. Needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoraTargets:
    """Names are matched by suffix, as peft matches them."""

    modules: tuple[str, ...] | None  # None is every linear layer but the head
    experts: tuple[str, ...] = ()  # parameters that each stack a matrix of every expert
    tokens: tuple[int, ...] = ()  # these rows of the embeddings and the head are trained outright
    excluded: str | None = None  # a pattern for the modules of the towers


@dataclass(frozen=True)
class Trainable:
    """A resumed run keeps these, whatever a new run would choose. The default is a new run's."""

    adapter: LoraTargets | None = None
    towers: bool = False  # in full fine-tuning: the vision and audio encoders too
