"""Keeps the identities of a run that an earlier release began, so that it is never repeated.

A mend that changes what the same settings give raises `EDITION`, which is part of the identities
up to train. So new training never meets the data or the results of the old code. Only settings
under which the earlier edition has paid for steps stay with that edition.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from fournee.training.disk.digests import digest_of

from ...training.settings.data import DataSettings
from ...training.settings.editions import EDITION
from ...training.settings.experiment import Experiment
from .aliases import Alias, Aliases, choose_aliases, read_kept_runs
from .cache import Cache
from .history import kept_runs
from .layout import Layout
from .lockfile import Entry, locked_stages
from .resolved import EARLIER_EDITION, Identity, Origin, Resolved, chain_digest, fingerprint
from .table import SHAPE_THE_MODEL, STAGES

_EARLIER_DEFAULTS = {"max_length": 2048, "too_long": "truncate"}
"""Of `data`. These now mean something else when they are not given."""


@dataclass(frozen=True)
class Run:
    """The identities of the stages that shape the model."""

    identities: dict[str, Identity]

    @property
    def key(self) -> str:
        return digest_of([self.identities[s].model_dump(mode="json") for s in SHAPE_THE_MODEL])

    def fingerprint(self, origin: Origin) -> str:
        return chain_digest("train", self.identities.__getitem__, origin)[:12]

    def has_steps(self, layout: Layout) -> bool:
        """Whether this workspace has checkpoints or a result of it, under that name."""
        run = self.fingerprint(Origin.of(layout))
        saved = chain(*(layout.checkpoints.glob(f"{run}/{kind}") for kind in ("step-*", "export")))
        if any(saved) or (layout.runs / run / "result.json").exists():
            return True
        cached = Cache(layout.root).results_of(layout.name)
        return self.is_among([*locked_stages(layout).values(), *cached], layout.name)

    def is_among(self, results: Sequence[Entry], name: str) -> bool:
        """Whether these results of DVC's lead from the data to its trained model."""
        layout, made = Layout(Path(), name), dict[str, str]()
        for stage in SHAPE_THE_MODEL:
            content = self.identities[stage].text().encode()
            own = str(layout.identity(stage))
            made[own] = hashlib.md5(content, usedforsecurity=False).hexdigest()
            output = str(STAGES[stage].cached_outputs(layout)[0])
            fitting = (
                result
                for result in results
                if own in result.deps and output in result.outs
                if all(made.get(path, md5) == md5 for path, md5 in result.deps.items())
            )
            if not (result := next(fitting, None)):
                return False
            made |= result.outs
        return True


Elsewhere = Callable[[Layout, Experiment, Run], bool]
"""Whether another machine has made steps of a run."""


def choose_run(
    names: Sequence[Layout],
    settings: Experiment,
    offered: list[Alias],
    pins: dict[str, str],
    elsewhere: Elsewhere,
) -> tuple[Run, Aliases]:
    """The run that the settings mean, and what to remember of it.

    `names` are the experiment's own and its former ones, and `pins` are those of its train stage.
    """
    layout, *former = names
    aliases = old_aliases = choose_aliases(layout, former, offered, settings.model)
    if (respelt := list(map(_as_spelt_earlier, offered))) != offered:
        old_aliases = choose_aliases(layout, former, respelt, settings.model)
    marked = {one.stage: one.identity.model_copy(update={"edition": EDITION}) for one in aliases}
    run = Run(marked | {"train": marked["train"].model_copy(update={"pins": pins})})
    earlier = Run({alias.stage: alias.identity for alias in old_aliases})
    if _stays_with_earlier(names, settings, run, earlier, elsewhere):
        return earlier, Aliases(known=old_aliases, kept={earlier.key: pins})
    return run, Aliases(known=aliases)


def with_earlier_defaults(data: DataSettings) -> DataSettings:
    """So that tokens which have to be made again are those that the run began with."""
    unset = _EARLIER_DEFAULTS.keys() - data.model_fields_set
    return data.model_copy(update={key: _EARLIER_DEFAULTS[key] for key in unset})


def _as_spelt_earlier(alias: Alias) -> Alias:
    """A default was left out of an identity, and also when it was given."""

    def respelt(identity: Identity) -> Identity:
        given = identity.settings.get("data", {}).items()
        data = {key: value for key, value in given if (key, value) not in _EARLIER_DEFAULTS.items()}
        sections = (identity.settings | {"data": data}).items()
        return identity.model_copy(update={"settings": {k: v for k, v in sections if v}})

    changes = {"meaning": respelt(alias.meaning), "identity": respelt(alias.identity)}
    return alias.model_copy(update=changes)


def _stays_with_earlier(
    names: Sequence[Layout], settings: Experiment, run: Run, earlier: Run, elsewhere: Elsewhere
) -> bool:
    layout = names[0]
    for name in names:
        # The earlier identities name no import and no teacher's commit, so these are held to
        # what they were when the run was first met.
        if (pins := read_kept_runs(name).get(earlier.key)) is not None:
            return pins == run.identities["train"].pins
    if has_steps := [name for name in names if earlier.has_steps(name)]:
        has_same_teacher = _teachers(has_steps, earlier) <= {settings.train.teacher_revision}
        return has_same_teacher and not run.has_steps(layout)
    if settings.train.after and _is_earlier(layout, settings.train.after.run):
        return True
    may_be_elsewhere = settings.storage is not None and not run.has_steps(layout)
    return may_be_elsewhere and elsewhere(layout, settings, earlier)


def _teachers(names: Iterable[Layout], run: Run) -> set[str | None]:
    """The commits that its teacher is known to have had."""
    commits = set()
    for layout in _with_kept_runs(names):
        with suppress(OSError, ValueError):
            if Identity.read(layout.identity("train")) == run.identities["train"]:
                train = Resolved.read(layout.settings).settings.get("train", {})
                commits.add(train.get("teacher_revision"))
    return commits - {None}


def _is_earlier(layout: Layout, run: str) -> bool:
    """Whether the run with this fingerprint, under any name, is of the earlier edition."""
    everyone = [Layout(layout.root, state.name) for state in layout.state.parent.glob("*/")]
    for other in _with_kept_runs(everyone):
        with suppress(OSError, ValueError):
            if fingerprint(other) == run:
                return Identity.read(other.identity("train")).edition == EARLIER_EDITION
    return False


def _with_kept_runs(names: Iterable[Layout]) -> list[Layout]:
    return [one for name in names for one in (name, *(run.layout for run in kept_runs(name)))]
