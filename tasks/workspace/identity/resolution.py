"""Checks an experiment, pins what it names, and works out its identities and its run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ....training.data.sources.locations import pinned
from ....training.disk.digests import digest_of
from ....training.disk.files import expand_home
from ....training.errors import FourneeError, UserError, did_you_mean
from ....training.images.markers import IMAGES_EDITION
from ....training.models.families import refuse_unknown_family
from ....training.network import hub
from ....training.settings.credentials import check_credentials
from ....training.settings.experiment import Experiment
from ....training.settings.model import ModelSettings
from ....training.settings.private import private_settings, with_values
from ....training.settings.train import TrainSettings
from ...config.ancestry import check_ancestry, link_parents
from ...config.launched import editing_launched, read_launched
from ...config.params import Params
from ..inputs.code import Code, sources_by_stage
from ..inputs.contents import Contents
from ..inputs.images import images_digest, named_images
from ..inputs.watching import files_read, is_not_weights
from ..layout import Layout, former_experiments
from ..resolved import Identity, ParentExport, Resolved, RunRecord, last_resolved, write_if_changed
from ..table import STAGES
from .matching import choose_run

_KEYS = {
    "model": ("model.name", "model.revision"),
    "tokenizer": ("tokenizer.name", "tokenizer.revision"),
    "teacher": ("train.teacher", "train.teacher_revision"),
}


@dataclass(frozen=True)
class Resolution:
    settings: Experiment
    parent: str | None
    run: RunRecord
    identities_under: Callable[[int], Mapping[str, Identity]]
    """What the identities would be under each edition."""
    pins: dict[str, str]
    inputs: dict[str, dict[str, str]]
    code: Code
    images: dict[str, list[str]]
    """By stage, the image files that its inputs name."""

    @property
    def identities(self) -> dict[str, Identity]:
        return {**self.identities_under(self.run.edition), **self.run.identities}

    def changed_stages(self, layout: Layout) -> list[str]:
        """The stages whose identity `write` would change."""
        written = last.identities if (last := last_resolved(layout)) else {}
        return [stage for stage, own in self.identities.items() if written.get(stage) != own]

    def has_new_parent_export(self, layout: Layout) -> bool:
        return ParentExport.of(layout) != parent_export(layout.root, self.parent)

    def write(self, layout: Layout) -> None:
        self.code.keep(layout)
        resolved = Resolved(
            settings=self.settings.model_dump(mode="json", exclude_unset=True),
            parent=self.parent,
            inputs=self.inputs,
            code=self.code.digests(),
            identities=self.identities,
            run=self.run,
        )
        write_if_changed(resolved, layout.settings)
        for_dvc = {layout.identity(stage): own for stage, own in resolved.identities.items()}
        for_dvc |= {} if self.parent else {layout.origin: ParentExport()}
        if [path for path, record in for_dvc.items() if write_if_changed(record, path)]:
            layout.committed.unlink(missing_ok=True)


def resolve(root: Path, params: Params, name: str, overrides: list[str]) -> Resolution:
    """Find every mistake that can be found cheaply. Nothing is recorded yet."""
    settings = params.load(name, overrides)
    check_ancestry(params, name)
    if settings.push.repo:
        check_credentials()
    if settings.model.family:
        refuse_unknown_family(settings.model.family)
    pins = _Pins(read_launched(root).pins)
    digests = _digest_local_files(root, settings)
    data = pinned(settings.data, lambda repo, revision: pins.commit(repo, revision, "dataset"))
    model = _locate(settings.model, "model", root, pins)
    tokenizer = _locate(settings.tokenizer, "tokenizer", root, pins)
    train = _with_teacher_pinned(settings.train, root, pins)
    if model.name and not model.revision:
        _require_weights(model, root)
        _add_digests(digests, root, model.name, ("train", "tokenize"))
    if tokenizer.name and not tokenizer.revision:
        _add_digests(digests, root, tokenizer.name, ("tokenizer", "tokenize"))
    code = Code.take(root, [one for named in sources_by_stage(settings).values() for one in named])
    watched = {  # code is run from its snapshot, so it may be edited meanwhile
        stage: {path: digest for path, digest in paths.items() if path not in code.snapshots}
        for stage, paths in digests.items()
        if paths
    }
    images = {stage: paths for stage, paths in named_images(root, settings).items() if paths}
    image_digests = {stage: images_digest(root, paths) for stage, paths in images.items()}
    if tokenizer.is_trained(model.name or model.experiment):
        digests["tokenizer"][""] = "trained"
    located = settings.model_copy(update={"data": data, "model": model, "tokenizer": tokenizer})
    settings = located.model_copy(update={"train": train})
    named = settings if located.train.teacher_revision else located  # else it is only a pin

    @cache
    def identities_under(edition: int) -> dict[str, Identity]:
        own, pinned_by = named.under(edition), {s: pins_of(s, settings, code) for s in STAGES}
        for stage, digest in image_digests.items() if edition >= IMAGES_EDITION else ():
            pinned_by[stage]["images"] = digest
        return {s: _identity(own, s, digests[s], pinned_by[s]) for s in STAGES}

    layout, parent = Layout(root, name), model.experiment
    names = [layout, *former_experiments(layout, params.names)]
    run = choose_run(names, settings, identities_under, parent_export(root, parent).content)
    if parent:
        export = {"name": str(Layout(Path(), parent).model), "experiment": None}
        settings = settings.model_copy(update={"model": model.model_copy(update=export)})
    return Resolution(settings, parent, run, identities_under, pins.used, watched, code, images)


def parent_export(root: Path, parent: str | None) -> ParentExport:
    """As it is now. It has no content until the parent has a model."""
    with suppress(UserError):
        content = parent and Contents(root).digest(str(Layout(root, parent).model))
        return ParentExport(parent=parent, content=content)
    return ParentExport(parent=parent)


def pins_of(stage: str, settings: Experiment, code: Code) -> dict[str, str]:
    pins = {}
    if named := sources_by_stage(settings).get(stage):
        pins["code"] = digest_of([code.snapshots[source].digest for source in named])
    if stage == "train" and settings.train.teacher_revision:
        pins["teacher"] = settings.train.teacher_revision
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


def _digest_local_files(root: Path, settings: Experiment) -> dict[str, dict[str, str]]:
    digests: dict[str, dict[str, str]] = {stage: {} for stage in STAGES}
    for key, stage, path in local_paths(settings):
        try:
            _add_digests(digests, root, path, [stage])
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
    return digests


def local_paths(settings: Experiment) -> Iterator[tuple[str, str, str]]:
    """The section, the stage and the path of each local file that a section names."""
    for key, section in settings:
        for stage, paths in getattr(section, "local_files", dict)().items():
            yield from ((key, stage, path) for path in paths)


def _add_digests(
    digests: dict[str, dict[str, str]], root: Path, path: str, stages: Iterable[str]
) -> None:
    contents = Contents(root)
    for stage in stages:
        digests[stage][path] = contents.digest(path, files_read(root, stage, path))


def _identity(
    settings: Experiment, stage: str, digests: dict[str, str], pins: dict[str, str]
) -> Identity:
    chosen = settings.identity(stage)
    hidden = {key: digest_of(value) for key, value in private_settings(chosen).items()}
    chosen = with_values(chosen, hidden)
    if "experiment" in chosen.get("model", {}):
        chosen["model"]["experiment"] = True  # the digest of its export stands for it
    return Identity(
        edition=settings.edition,
        version=STAGES[stage].version,
        settings=_without_paths(chosen, digests),
        contents=list(digests.values()),
        pins=pins,
    )


def _without_paths(value: Any, digests: dict[str, str]) -> Any:
    """Content stands in for each path, so that a workspace or its data can be moved."""
    if isinstance(value, dict):
        return {key: _without_paths(entry, digests) for key, entry in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, digests) for item in value]
    return digests.get(value, value) if isinstance(value, str) else value
