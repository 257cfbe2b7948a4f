"""Checks an experiment, pins what it names, and works out each stage's identity."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fournee.training.data.sources.locations import pinned
from fournee.training.disk.digests import digest_of
from fournee.training.disk.files import expand_home
from fournee.training.disk.stored import StoredRecord
from fournee.training.network import hub

from ...training.errors import FourneeError, UserError, did_you_mean
from ...training.models.families import refuse_unknown_family
from ...training.settings.credentials import check_credentials
from ...training.settings.experiment import Experiment
from ...training.settings.model import ModelSettings
from ...training.settings.private import private_settings, with_values
from ...training.settings.section import Section
from ...training.settings.train import TrainSettings
from ..config.ancestry import check_ancestry, link_parents
from ..config.launched import editing_launched, read_launched
from ..config.params import Params
from .aliases import Alias, Aliases, remember_aliases
from .code import Code, sources_by_stage
from .contents import Contents
from .editions import Elsewhere, choose_run, with_earlier_defaults
from .history import keep_run
from .inputs import files_read, is_not_weights
from .layout import Layout, former_experiments
from .mends import mends_notice
from .resolved import Identity, Origin, Resolved, chain_digest
from .table import SHAPE_THE_MODEL, STAGES

log = logging.getLogger(__name__)

_KEYS = {
    "model": ("model.name", "model.revision"),
    "tokenizer": ("tokenizer.name", "tokenizer.revision"),
    "teacher": ("train.teacher", "train.teacher_revision"),
}


@dataclass(frozen=True)
class Resolution:
    settings: Experiment
    parent: str | None
    identities: dict[str, Identity]
    pins: dict[str, str]
    inputs: dict[str, dict[str, str]]
    aliases: Aliases
    code: Code

    def changed_stages(self, layout: Layout) -> list[str]:
        """The stages whose identity file `write` would change."""
        return [
            stage
            for stage, identity in self.identities.items()
            if not _holds(layout.identity(stage), identity)
        ]

    def fingerprint(self, layout: Layout) -> str:
        """What `stage_identity` will give for the train stage, once these settings are written."""
        return chain_digest("train", self.identities.__getitem__, Origin.of(layout))

    def write(self, layout: Layout) -> None:
        if self.changed_stages(layout):
            keep_run(layout)
        remember_aliases(layout, self.aliases)
        self.code.keep(layout)
        given = self.settings.model_dump(mode="json", exclude_unset=True)
        files: dict[Path, StoredRecord] = {
            layout.settings: Resolved(
                settings=given, parent=self.parent, inputs=self.inputs, code=self.code.digests()
            ),
            **{layout.identity(stage): identity for stage, identity in self.identities.items()},
        }
        if self.parent is None:
            files[layout.origin] = Origin()
        for path, record in files.items():
            if not _holds(path, record):  # DVC would hash a rewritten file again
                record.write(path)
        if notice := mends_notice(layout):
            log.warning("%s", notice)


def resolve(
    root: Path,
    params: Params,
    name: str,
    overrides: list[str],
    elsewhere: Elsewhere = lambda *_: False,
) -> Resolution:
    """Find every mistake that can be found cheaply. Nothing is recorded yet."""
    settings = params.load(name, overrides)
    check_ancestry(params, name)
    if settings.push.repo:
        check_credentials()
    if settings.model.family:
        refuse_unknown_family(settings.model.family)
    contents, pins = Contents(root), _Pins(read_launched(root).pins)
    digests = _digest_local_files(settings, contents)
    data = pinned(settings.data, lambda repo, revision: pins.commit(repo, revision, "dataset"))
    model = _locate(settings.model, "model", root, pins)
    tokenizer = _locate(settings.tokenizer, "tokenizer", root, pins)
    train = _with_teacher_pinned(settings.train, root, pins)
    if settings.train.teacher_revision:
        # Runs are stored under the teacher's name, and any other commit is among the pins.
        settings = settings.model_copy(update={"train": train})
    if model.name and not model.revision:
        _require_weights(model, root)
        digests["train"][model.name] = contents.digest(model.name)
        digests["tokenize"][model.name] = contents.digest(model.name, is_not_weights)
    if tokenizer.name and not tokenizer.revision:
        digest = contents.digest(tokenizer.name, is_not_weights)
        digests["tokenizer"][tokenizer.name] = digests["tokenize"][tokenizer.name] = digest
    inputs = {
        stage: {named: contents.digest(named, files_read(root, stage, named)) for named in paths}
        for stage, paths in digests.items()
        if paths
    }
    if tokenizer.is_trained(model.name or model.experiment):
        digests["tokenizer"][""] = "trained"
    settings = settings.model_copy(update={"data": data, "model": model, "tokenizer": tokenizer})
    sources = sources_by_stage(settings)
    code = Code.take(root, [source for named in sources.values() for source in named])
    identities = {stage: _identity(settings, stage, digests[stage]) for stage in STAGES}
    offered = [
        Alias(
            stage=stage,
            meaning=_identity(settings, stage, digests[stage] | inputs.get(stage, {})),
            identity=identities[stage],
        )
        for stage in SHAPE_THE_MODEL
    ]
    identities = {
        stage: identity.model_copy(update={"pins": _pins_of(stage, sources, code, train)})
        for stage, identity in identities.items()
    }
    settings = settings.model_copy(update={"train": train})
    layout = Layout(root, name)
    names = [layout, *former_experiments(layout, params.names)]
    run, aliases = choose_run(names, settings, offered, identities["train"].pins, elsewhere)
    data = with_earlier_defaults(data) if aliases.kept else data
    if parent := model.experiment:
        export = str(Layout(Path(), parent).model)
        model = model.model_copy(update={"name": export, "experiment": None})
    settings = settings.model_copy(update={"model": model, "data": data})
    watched = {  # code is run from its snapshot, so it may be edited meanwhile
        stage: {path: digest for path, digest in paths.items() if path not in code.snapshots}
        for stage, paths in inputs.items()
    }
    identities |= run.identities
    return Resolution(settings, parent, identities, pins.used, watched, aliases, code)


def _pins_of(
    stage: str, sources: dict[str, list[str]], code: Code, train: TrainSettings
) -> dict[str, str]:
    pins = {}
    if named := sources.get(stage):
        pins["code"] = digest_of([code.snapshots[source].digest for source in named])
    if stage == "train" and train.teacher_revision:
        pins["teacher"] = train.teacher_revision
    return pins


def remember(root: Path, resolution: Resolution) -> None:
    with editing_launched(root) as launched:
        launched.pins |= resolution.pins
        link_parents(root, launched)


class _Pins:
    """A Hub name keeps the commit of its first use, so later runs need no network."""

    def __init__(self, known: dict[str, str]) -> None:
        self._known = known
        self.used: dict[str, str] = {}

    def commit(self, repo: str, revision: str | None, kind: hub.Kind) -> str:
        key = f"{kind} {repo}@{revision or 'main'}"
        if key not in self.used:
            self.used[key] = self._known.get(key) or hub.pin(repo, revision, kind)
        return self.used[key]


def _locate(section: Any, key: str, root: Path, pins: _Pins) -> Any:
    """A model's or tokenizer's section, with a folder that exists or else with a Hub commit."""
    if not section.name:
        return section
    name_key, revision_key = _KEYS[key]
    name = expand_home(section.name)
    path = root / name
    if path.is_dir():
        if section.revision:
            raise UserError(f"{revision_key} is for the Hub, and {name} is a folder. Remove it.")
        if key != "tokenizer" and not any(path.glob("*config.json")):
            raise UserError(f"{name_key}: {name} has no config.json. Name a transformers folder.")
        return section.model_copy(update={"name": name})
    if path.exists():
        raise UserError(f"{name_key}: {name} is a file. Name the folder that holds it.")
    nearby = _close_folder(name, path)
    if section.name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"{name_key}: the folder {name} does not exist.{nearby}")
    try:
        commit = pins.commit(name, section.revision, "model")
    except FourneeError as error:
        raise type(error)(f"{error}{nearby}") from None
    return section.model_copy(update={"revision": commit})


def _with_teacher_pinned(train: TrainSettings, root: Path, pins: _Pins) -> TrainSettings:
    if not (asked := train.teacher_model):
        return train
    teacher = _locate(asked, "teacher", root, pins)
    return train.model_copy(update={"teacher": teacher.name, "teacher_revision": teacher.revision})


def _require_weights(model: ModelSettings, root: Path) -> None:
    folder = root / str(model.name)
    if not model.from_scratch and all(is_not_weights(file.name) for file in folder.iterdir()):
        raise UserError(
            f"model.name: {model.name} holds no weights. Add them, or set model.weights: random."
        )


def _close_folder(name: str, path: Path) -> str:
    models = [config.parent.name for config in path.parent.glob("*/config.json")]
    return did_you_mean(name, [str(Path(name).parent / model) for model in models])


def _digest_local_files(settings: Experiment, contents: Contents) -> dict[str, dict[str, str]]:
    digests: dict[str, dict[str, str]] = {stage: {} for stage in STAGES}
    for key, section in settings:
        if not (isinstance(section, Section) and hasattr(section, "local_files")):
            continue
        for stage, paths in getattr(section, "local_files")().items():  # noqa: B009
            try:
                digests[stage] |= {path: contents.digest(path) for path in paths}
            except UserError as error:
                raise UserError(f"{key}: {error}") from None
    return digests


def _identity(settings: Experiment, stage: str, digests: dict[str, str]) -> Identity:
    chosen = settings.identity(stage)
    hidden = {key: digest_of(value) for key, value in private_settings(chosen).items()}
    chosen = with_values(chosen, hidden)
    if "experiment" in chosen.get("model", {}):
        chosen["model"]["experiment"] = True  # origin.json stands for its export
    return Identity(
        version=STAGES[stage].version,
        settings=_without_paths(chosen, digests),
        contents=list(digests.values()),
    )


def _without_paths(value: Any, digests: dict[str, str]) -> Any:
    """Content stands in for each path, so that a workspace or its data can be moved."""
    if isinstance(value, dict):
        return {key: _without_paths(entry, digests) for key, entry in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, digests) for item in value]
    return digests.get(value, value) if isinstance(value, str) else value


def _holds(path: Path, record: StoredRecord) -> bool:
    try:
        return type(record).read(path) == record
    except (OSError, ValueError):
        return False
