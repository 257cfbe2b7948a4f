"""Keeps a stage's identity through edits that cannot change its result.

An identity spells settings as they were given, and counts every file in a folder. Stored runs and
buckets are found by it, so that form cannot change. Instead, an experiment goes on using the first
identity that it had for the same meaning: one without the README, say, or the spelt-out default.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import ValidationError

from fournee.training.disk.digests import digest_of
from fournee.training.disk.stored import Record, StoredRecord

from ...training.errors import UserError
from ...training.settings.model import ModelSettings
from ...training.settings.train import TrainSettings
from .layout import Layout
from .outputs import Outputs
from .resolved import Identity
from .table import SHAPE_THE_MODEL

_KINDS_OF_DATA = ("answers", "pairs", "labels")


class Alias(Record):
    stage: str
    meaning: Identity  # made only from the files that the stage reads
    identity: Identity
    data: str = ""  # for train, whose defaults depend on the data: the identities before it


class Aliases(StoredRecord):
    known: list[Alias] = []
    kept: dict[str, dict[str, str]] = {}
    """The runs that stay with the earlier edition, each with the pins that it is held to."""


def choose_aliases(
    layout: Layout, former: Iterable[Layout], offered: list[Alias], model: ModelSettings
) -> list[Alias]:
    """`offered`, each with the identity that the experiment, or a `former` one, had for it."""
    known = [alias for one in (layout, *former) for alias in read_aliases(one)]
    chosen: dict[str, Alias] = {}
    for alias in offered:
        if alias.stage == "train":
            alias = alias.model_copy(update={"data": _data_key(chosen.values())})
        alike = [one for one in known if (one.stage, one.data) == (alias.stage, alias.data)]
        same = next((one for one in alike if one.meaning == alias.meaning), None)
        if not same and alias.stage == "download":
            same = _same_rows(layout, alias, alike)
        if not same and alias.stage == "train":
            same = _same_training(layout, alias, alike, model)
        identity = (same or alias).identity
        chosen[alias.stage] = alias.model_copy(update={"identity": identity})
    return list(chosen.values())


def read_aliases(layout: Layout) -> list[Alias]:
    """An experiment with no record of them has at least the identities that it is using."""
    with suppress(FileNotFoundError, ValueError):
        return Aliases.read(layout.aliases).known
    return list(_in_use(layout))


def read_kept_runs(layout: Layout) -> dict[str, dict[str, str]]:
    with suppress(FileNotFoundError, ValueError):
        return Aliases.read(layout.aliases).kept
    return {}


def remember_aliases(layout: Layout, more: Aliases) -> None:
    known, kept = read_aliases(layout), read_kept_runs(layout)
    new = [alias for alias in more.known if alias not in known]
    if new or kept | more.kept != kept or not layout.aliases.exists():
        Aliases(known=known + new, kept=kept | more.kept).write(layout.aliases)


def _in_use(layout: Layout) -> Iterator[Alias]:
    earlier: list[Alias] = []
    with suppress(FileNotFoundError, ValueError):
        for stage in SHAPE_THE_MODEL:
            identity = Identity.read(layout.identity(stage)).bare()
            data = _data_key(earlier) if stage == "train" else ""
            earlier.append(Alias(stage=stage, meaning=identity, identity=identity, data=data))
            yield earlier[-1]


def _data_key(aliases: Iterable[Alias]) -> str:
    return digest_of([alias.identity.model_dump(mode="json") for alias in aliases])


def _same_rows(layout: Layout, wanted: Alias, known: list[Alias]) -> Alias | None:
    """The one in use, if `data.learn_from` now spells out what its rows turned out to hold."""
    data = dict(wanted.meaning.settings.get("data", {}))
    if not (spelt := data.pop("learn_from", None)):
        return None
    unspelt = wanted.meaning.model_copy(
        update={"settings": wanted.meaning.settings | {"data": data}}
    )
    in_use = [alias.identity for alias in _in_use(layout)]
    same = next((one for one in known if one.meaning == unspelt and one.identity in in_use), None)
    return same if same and _kind_of_data(layout) == spelt else None


def _same_training(
    layout: Layout, wanted: Alias, known: list[Alias], model: ModelSettings
) -> Alias | None:
    """One whose `train` settings differ only in spelling out what is the default."""
    alike = [one for one in known if _beside_train(one.meaning) == _beside_train(wanted.meaning)]
    if not alike:
        return None
    kind = any(one.data == wanted.data for one in _in_use(layout)) and _kind_of_data(layout)
    settled = partial(_settled, model=model, kinds=[kind] if kind else _KINDS_OF_DATA)
    recipes = settled(wanted.meaning)
    return next((one for one in alike if recipes and settled(one.meaning) == recipes), None)


def _beside_train(identity: Identity) -> Identity:
    return identity.model_copy(update={"settings": identity.settings | {"train": None}})


def _kind_of_data(layout: Layout) -> str | None:
    """What the rows of the identities in use hold, once they have been tokenized."""
    from ...training.data.store import TokenStore

    if Outputs(layout).is_current("tokenize"):
        with suppress(OSError, ValueError, UserError):
            return TokenStore(layout.tokens / "train").learn_from
    return None


def _settled(identity: Identity, model: ModelSettings, kinds: Iterable[str]) -> list[Any]:
    from ...training.recipe import settle

    try:
        train = TrainSettings.model_validate(identity.settings.get("train", {}))
        # Two lengths of a sample tell a batch in tokens from one in samples.
        return [dict(settle(train, model, size, kind)) for kind in kinds for size in (1, 1000)]
    except (ValidationError, UserError):
        return []
