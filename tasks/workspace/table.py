"""The table of stages. dvc.yaml is made from it, and stages/ has a module for each entry."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...training.errors import UserError, did_you_mean
from .layout import Layout


@dataclass(frozen=True)
class Stage:
    version: int
    """Raise it when the stage's result changes meaning. Nothing else about the code is compared,
    so an upgrade never repeats a finished run by accident."""
    after: tuple[str, ...] = ()
    """The stages whose results it is made from."""
    deps: tuple[Path, ...] = ()
    """What it reads, beside its own identity."""
    outs: tuple[Path, ...] = ()
    metrics: tuple[Path, ...] = ()
    plots: tuple[Path, ...] = ()
    options: dict[Path, dict[str, Any]] = field(default_factory=dict)
    """DVC's options for some of those files."""
    rereads: tuple[str, ...] = ()
    """The earlier stages whose local files it opens again, such as the starting model."""

    def cached_outputs(self, layout: Layout) -> list[Path]:
        """The files and folders of one experiment that DVC keeps in its cache."""
        return [
            layout.root / str(path).replace(EACH.name, layout.name)
            for path in (*self.outs, *self.metrics, *self.plots)
            if self.options.get(path, {}).get("cache", True)
        ]


EACH = Layout(Path(), "${key}")
"""The paths of every experiment, as dvc.yaml spells them."""

# DVC finds a cached result by the stage's command and paths. So those of the stages up to train
# can never change: finished runs would be trained again, and buckets would not be found.
STAGES = {
    "download": Stage(1, outs=(EACH.rows,)),
    "tokenizer": Stage(1, ("download",), deps=(EACH.rows,), outs=(EACH.trained_tokenizer,)),
    "tokenize": Stage(
        1,
        ("tokenizer",),
        deps=(EACH.origin, EACH.rows, EACH.trained_tokenizer),
        outs=(EACH.tokens,),
    ),
    "dry_run": Stage(
        1,
        ("train",),  # it takes training's first steps
        deps=(EACH.identity("train"), EACH.origin, EACH.tokens),
        outs=(EACH.length, EACH.plan),
        rereads=("train",),
    ),
    "train": Stage(
        1,
        ("tokenize",),
        deps=(EACH.origin, EACH.tokens, EACH.length),  # not the plan: a forecast never retrains
        outs=(EACH.model, EACH.history),
        metrics=(EACH.summary,),
    ),
    "evaluate": Stage(
        4,
        ("train",),
        deps=(EACH.rows, EACH.tokens, EACH.model),
        outs=(EACH.answers, EACH.mistakes, EACH.suspects),
        metrics=(EACH.metrics,),
        rereads=("train",),
    ),
    "generate": Stage(
        3,
        ("train",),
        deps=(EACH.rows, EACH.tokens, EACH.model),
        outs=(EACH.generations, EACH.samples),
        rereads=("train",),
    ),
    "export": Stage(
        2,
        ("generate",),  # each file takes the generation tests again
        deps=(EACH.identity("generate"), EACH.rows, EACH.tokens, EACH.model, EACH.generations),
        outs=(EACH.export,),
        rereads=("generate",),
    ),
    "report": Stage(
        4,
        ("dry_run", "evaluate", "generate", "export"),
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
        ("report",),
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

SHAPE_THE_MODEL = ("download", "tokenizer", "tokenize", "train")
"""Settings that reach one of these give other weights."""

# What the flow tells a stage. It cannot go in the command, which DVC compares.
FLOW_VARIABLE = "FOURNEE_FLOW_PID"
OVERRIDES_VARIABLE = "FOURNEE_OVERRIDES"
RESUME_VARIABLE = "FOURNEE_RESUME"


def stages_until(until: str | None) -> list[str]:
    stages = list(STAGES)
    if until is None:
        return stages
    if (stage := until.replace("-", "_")) not in stages:
        advice = did_you_mean(stage, stages) or f" The stages are {', '.join(stages)}."
        raise UserError(f"--until {until}: there is no such stage.{advice}")
    return stages[: stages.index(stage) + 1]
