"""The table of stages. dvc.yaml is made from it, and stages/ has a module for each entry."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...training.errors import UserError, did_you_mean
from .layout import Layout


@dataclass(frozen=True)
class Stage:
    version: int
    """Raise it when the stage's result changes meaning. Nothing else about the code is compared.
    For a stage that shapes the model, use an edition instead (training/settings/editions.py)."""
    deps: tuple[Path, ...] = ()
    """What it reads, beside its own identity."""
    outs: tuple[Path, ...] = ()
    metrics: tuple[Path, ...] = ()
    plots: tuple[Path, ...] = ()
    options: dict[Path, dict[str, Any]] = field(default_factory=dict)
    """DVC's options for some of those files."""
    rereads: tuple[str, ...] = ()
    """The earlier stages whose local files it opens again, such as the starting model."""

    def outputs(self, layout: Layout) -> list[Path]:
        """One experiment's files and folders. No two of any stage have the same last name."""
        paths = (*self.outs, *self.metrics, *self.plots)
        return [layout.root / str(path).replace(EACH.name, layout.name) for path in paths]

    @property
    def is_stored(self) -> bool:
        """Whether an earlier result can be restored in place of running it."""
        return all(options.get("cache", True) for options in self.options.values())


EACH = Layout(Path(), "${key}")
"""The paths of every experiment, as dvc.yaml spells them."""

STAGES = {
    "download": Stage(1, outs=(EACH.rows,)),
    "tokenizer": Stage(1, deps=(EACH.rows,), outs=(EACH.trained_tokenizer,)),
    "tokenize": Stage(
        1,
        deps=(EACH.origin, EACH.rows, EACH.trained_tokenizer),
        outs=(EACH.tokens,),
    ),
    "dry_run": Stage(
        1,
        deps=(EACH.identity("train"), EACH.origin, EACH.tokens),
        outs=(EACH.length, EACH.plan),
        rereads=("train",),
    ),
    "train": Stage(
        1,
        deps=(EACH.origin, EACH.tokens, EACH.length),  # not the plan: a forecast never retrains
        outs=(EACH.model, EACH.history),
        metrics=(EACH.summary,),
    ),
    "evaluate": Stage(
        4,
        deps=(EACH.rows, EACH.tokens, EACH.model),
        outs=(EACH.answers, EACH.mistakes, EACH.suspects),
        metrics=(EACH.metrics,),
        rereads=("train",),
    ),
    "generate": Stage(
        3,
        deps=(EACH.rows, EACH.tokens, EACH.model),
        outs=(EACH.generations, EACH.samples),
        rereads=("train",),
    ),
    "export": Stage(
        2,
        deps=(EACH.identity("generate"), EACH.rows, EACH.tokens, EACH.model, EACH.generations),
        outs=(EACH.export,),
        rereads=("generate",),
    ),
    "report": Stage(
        4,
        deps=(
            EACH.identities,
            EACH.tokens / "summary.json",
            EACH.plan,
            EACH.summary,
            EACH.history,
            EACH.metrics,
            EACH.answers,
            EACH.generations,
            EACH.export / "checks.json",
        ),
        outs=(EACH.report, EACH.verdict),
        plots=(EACH.curves,),
        options={EACH.curves: {"x": "step", "y": "loss"}},
    ),
    "push": Stage(
        2,
        deps=(EACH.model, EACH.metrics, EACH.generations, EACH.export, EACH.report, EACH.verdict),
        outs=(EACH.receipt,),
        options={EACH.receipt: {"cache": False}},  # going back to an earlier model publishes it
    ),
}

PREPARATIONS = {  # these write the identities of the stages above
    "settings": Stage(
        1, outs=(EACH.identities,), options={EACH.identities: {"cache": False, "persist": True}}
    ),
    "origin": Stage(
        1,
        deps=(Layout(Path(), "${item}").model,),
        outs=(EACH.origin,),
        options={EACH.origin: {"cache": False}},
    ),
}

DATA_STAGES = ("download", "tokenizer", "tokenize")
"""Experiments share the results of these."""
SHAPE_THE_MODEL = (*DATA_STAGES, "train")
"""Settings that reach one of these give other weights."""

# What the flow tells a stage's process, and through it every rank.
FLOW_VARIABLE = "FOURNEE_FLOW_PID"
RESUME_VARIABLE = "FOURNEE_RESUME"


def stages_until(until: str | None) -> list[str]:
    stages = list(STAGES)
    if until is None:
        return stages
    if (stage := until.replace("-", "_")) not in stages:
        advice = did_you_mean(stage, stages) or f" The stages are {', '.join(stages)}."
        raise UserError(f"--until {until}: there is no such stage.{advice}")
    return stages[: stages.index(stage) + 1]
