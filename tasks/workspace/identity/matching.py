"""Which run an experiment's settings mean: one that has begun, or a new one.

Both sides are put into canonical form when they are compared, and nothing is found by a stored
hash of settings. So a later release can add a setting or change a default, and still find the run.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from ....training.disk.digests import digest_of
from ....training.errors import UserError
from ....training.settings.editions import EDITION, former_defaults
from ....training.settings.experiment import Experiment
from ....training.settings.model import ModelSettings
from ....training.settings.train import TrainSettings
from ..layout import Layout, experiments_in
from ..resolved import Identity, RunRecord, TrainingData, data_key
from ..results.runs import begun_runs
from ..table import DATA_STAGES, SHAPE_THE_MODEL

Identities = Mapping[str, Identity]

_KINDS_OF_DATA = ("answers", "pairs", "labels")


def choose_run(
    names: Sequence[Layout],
    settings: Experiment,
    identities_under: Callable[[int], Identities],
    parent_export: str | None,
    edition: int | None = None,
) -> RunRecord:
    """`names` are the experiment's own and its former ones. `edition` rules the others out.

    `parent_export` is None while the parent has no model, and then any run of it will do.
    """
    runs = [
        run
        for name in names
        for run in begun_runs(name)
        if edition in (None, run.edition) and parent_export in (None, run.parent_export)
        if _same_training(run, identities_under(run.edition)["train"], settings.model)
    ]
    for run in runs:
        if _data(identities_under(run.edition), run) == _data(run.identities, run):
            return run
    for run in runs:  # other test rows keep a run, if the training rows turn out the same
        wanted = identities_under(run.edition)
        if _data(wanted, run, with_test=False) == _data(run.identities, run, with_test=False):
            stored = names[0].shared_data / data_key("tokenize", wanted, run.parent_export)
            data = TrainingData.at(stored / names[0].tokens.name)
            if data == run.data:
                changed = {stage: wanted[stage] for stage in DATA_STAGES}
                return run.model_copy(update={"identities": run.identities | changed})
            if data is None:  # they have yet to be prepared, and in that run's way
                edition = edition or run.edition
    edition = edition or _edition_of_extended_run(names[0], settings) or EDITION
    identities = {stage: identities_under(edition)[stage] for stage in SHAPE_THE_MODEL}
    parts = [data_key("tokenize", identities, parent_export), identities["train"].digest]
    return RunRecord(
        fingerprint=digest_of(parts, 12),
        edition=edition,
        identities=identities,
        parent_export=parent_export,
    )


def _edition_of_extended_run(layout: Layout, settings: Experiment) -> int | None:
    if not (after := settings.train.after):
        return None
    runs = (run for experiment in experiments_in(layout.root) for run in begun_runs(experiment))
    return next((run.edition for run in runs if run.fingerprint == after.run), None)


def _data(identities: Identities, run: RunRecord, with_test: bool = True) -> list[Any]:
    """The data stages' identities in canonical form, given what `run` found in the data."""
    download, *others = (identities[stage] for stage in DATA_STAGES)
    data = dict(download.settings.get("data", {}))
    if run.data and data.get("learn_from") == run.data.learn_from:
        data.pop("learn_from", None)
    if not with_test:
        data.pop("test_source", None)
        if data.get("test_size") == 0:
            del data["test_size"]
    images = download.pins if with_test else None  # they may be the test rows' own
    return [download.version, data, images, others]  # `data` has the digest of each file


def _same_training(run: RunRecord, wanted: Identity, model: ModelSettings) -> bool:
    """Whether they differ only in spelling out defaults."""
    begun = run.identities["train"]
    if _without_train(begun) != _without_train(wanted):
        return False
    if _train(begun) == _train(wanted):
        return True
    kinds = [run.data.learn_from] if run.data and run.data.learn_from else _KINDS_OF_DATA
    try:
        return _recipes(begun, model, kinds) == _recipes(wanted, model, kinds)
    except (ValidationError, UserError):
        return False


def _without_train(identity: Identity) -> Identity:
    return identity.model_copy(update={"settings": identity.settings | {"train": None}})


def _train(identity: Identity) -> dict[str, Any]:
    """The teacher counts by its digest or its commit, which the identity has elsewhere."""
    train = identity.settings.get("train", {})
    return train | {"teacher": "teacher", "teacher_revision": None} if "teacher" in train else train


def _recipes(identity: Identity, model: ModelSettings, kinds: Iterable[str]) -> list[Any]:
    from ....training.recipe import chooses_replay, searches_lr, settle

    values = former_defaults(identity.edition, "train") | _train(identity)
    train = TrainSettings.model_validate(values).under(identity.edition)
    # Two sample lengths tell a batch in tokens from one in samples. Two kinds of data, small with
    # labels and large without, tell a default that follows from it from a value that was given.
    recipes = [
        settle(train, model, length, kind, examples=examples, labels=labels)
        for kind in kinds
        for length, examples, labels in ((1, 1, 2), (1000, None, 0))
    ]
    choices = searches_lr, chooses_replay
    return [(dict(one), [ask(train, model, one.algorithm) for ask in choices]) for one in recipes]
