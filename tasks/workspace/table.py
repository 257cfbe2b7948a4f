"""The stages in order, and the version of each one's code. dvc.yaml lists their files."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    version: int
    """Raise it when the stage's result changes meaning. Nothing else about the code is compared,
    so an upgrade never repeats a finished run by accident."""
    after: tuple[str, ...] = ()
    """The stages whose results it is made from."""


STAGES = {
    "download": Stage(1),
    "tokenizer": Stage(1, ("download",)),
    "tokenize": Stage(1, ("tokenizer",)),
    "dry_run": Stage(1, ("train",)),  # it takes training's first steps
    "train": Stage(1, ("tokenize",)),
    "evaluate": Stage(1, ("train",)),
    "generate": Stage(1, ("train",)),
    "report": Stage(1, ("dry_run", "evaluate", "generate")),
    "push": Stage(1, ("report",)),
}

SHAPE_THE_MODEL = ("download", "tokenizer", "tokenize", "train")
"""Settings that reach one of these give other weights."""

PREPARATIONS = ("settings", "origin")
"""These write the identities of the stages above."""

# What the flow tells a stage. It cannot go in the command, which DVC compares.
FLOW_VARIABLE = "FOURNEE_FLOW_PID"
OVERRIDES_VARIABLE = "FOURNEE_OVERRIDES"
RESUME_VARIABLE = "FOURNEE_RESUME"
