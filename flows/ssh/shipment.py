"""What a host needs to run an experiment: its settings, its inputs, and the work done so far.

params.yaml itself stays at home, with its other experiments and any secret in it.
"""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from ...tasks.config.params import Params
from ...tasks.workspace.identity.resolution import Resolution
from ...tasks.workspace.inputs.code import Code
from ...tasks.workspace.inputs.contents import Contents
from ...tasks.workspace.inputs.watching import files_read
from ...tasks.workspace.layout import Layout
from ...tasks.workspace.request import RunRequest
from ...tasks.workspace.resolved import fingerprint
from ...tasks.workspace.results.outputs import Outputs
from ...tasks.workspace.results.runs import RECORD
from ...tasks.workspace.results.store import MANIFEST, StageResult, Store, has_trained_model
from ...tasks.workspace.table import DATA_STAGES
from ...training.checkpoints.folder import Manifest, find_damage, list_checkpoints, step_of
from ...training.disk.files import expand_home, write_atomically
from ...training.errors import UserError
from ...training.settings.private import private_settings, without_private
from ...training.user_code import source_of
from .job_files import run_records
from .protocol import Inventory

_EXTERNAL = "external"  # on the host, holds the files that lie outside the workspace at home


@dataclass(frozen=True)
class Shipment:
    lineage: Sequence[RunRequest]
    """The experiment, prepared up to its tokens, and then its trained ancestors."""

    @property
    def layout(self) -> Layout:
        return self.lineage[0].layout

    @property
    def resolutions(self) -> list[Resolution]:
        return [request.resolution for request in self.lineage]

    def extras(self) -> list[str]:
        settings = self.lineage[0].resolution.settings
        lora, modules = settings.model.lora, _modules(self.lineage[0])
        needed = {
            "harness": settings.evaluate.harness,
            "molecules": any("rdkit" in path.read_text("utf-8", "replace") for _, path in modules),
            "quantize": (lora and lora.quantize) or settings.train.optimizer == "adamw-8bit",
            "serve": settings.export.gguf,
            "wandb": settings.tracking.wandb != "off",
        }
        return [extra for extra, is_needed in needed.items() if is_needed]

    def experiments(self) -> dict[str, Any]:
        """Each with all that it inherits, and with paths as they are on the host."""
        moved = {named: self._path_on_host(named) for _, named in self._inputs()}
        return {
            request.layout.name: _with_paths(without_private(_as_written(request)), moved)
            for request in self.lineage
        }

    def private_overrides(self) -> list[str]:
        """The settings that may hold a secret, which no file on the host gets."""
        request = self.lineage[0]
        finish = request.resolution.settings.finish
        values = private_settings(_as_written(request))
        values |= {"finish.command": finish.command, "finish.notify": finish.notify}
        return [f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in values.items() if v]

    def pins(self) -> dict[str, str]:
        return {key: commit for one in self.resolutions for key, commit in one.pins.items()}

    def inputs_on_host(self) -> list[tuple[str, str]]:
        return [(stage, self._path_on_host(named)) for stage, named in self._inputs()]

    def input_files(self) -> dict[str, Path]:
        """The files that the identities are made from, by their paths on the host."""
        root = self.layout.root
        files = {
            self._place(path): path
            for stage, named in self._inputs()
            for path in Contents(root).files(named, files_read(root, stage, named)).values()
        }
        images = (root / path for one in self.resolutions for path in _images(one))
        files |= {self._place(path): path for path in images if path.is_file()}
        return files | {place: path for one in self.lineage for place, path in _modules(one)}

    def earlier_work(self, there: Inventory) -> dict[str, Path]:
        """Prepared data, and the training that the host lacks, unless `storage` has them."""
        layout, settings = self.layout, self.lineage[0].resolution.settings
        paths = [path for one in self.lineage for path in _stored(one, there)]
        run_folder = layout.checkpoints / fingerprint(layout)
        if has_trained_model(layout):
            paths += run_records(layout, run_folder.name)
        elif not settings.storage and (newer := _resumable(run_folder, there.newest_step)):
            paths += [*run_records(layout, run_folder.name), *newer]
        if (after := settings.train.after) and not (there.checkpoints or has_trained_model(layout)):
            for last in layout.checkpoints.parent.glob(f"*/{after.run}/step-{after.step}"):
                paths += _with_best(last)
        return {self._place(path): path for path in paths if path.exists()}

    def link_external_base(self) -> None:
        """An adapter names its base by the path on the host, which must lead there at home too."""
        model, root = self.lineage[0].resolution.settings.model, self.layout.root
        base = root / expand_home(model.name or "")
        if model.lora and base.is_dir() and not (link := root / self._place(base)).exists():
            write_atomically(link.with_name(".gitignore"), "*\n")
            link.unlink(missing_ok=True)
            link.symlink_to(base.resolve())

    def _inputs(self) -> list[tuple[str, str]]:
        inputs = (one.inputs.items() for one in self.resolutions)
        return [(stage, named) for each in inputs for stage, paths in each for named in paths]

    def _path_on_host(self, named: str) -> str:
        path = PurePath(expand_home(named))
        return self._place(path) if path.is_absolute() or ".." in path.parts else named

    def _place(self, path: PurePath) -> str:
        root = self.layout.root
        path = PurePath(os.path.normpath(root / path))
        inside = path.is_relative_to(root)
        return path.relative_to(root).as_posix() if inside else _EXTERNAL + path.as_posix()


def _as_written(request: RunRequest) -> dict[str, Any]:
    settings = Params.read(request.layout.root).load(request.layout.name, request.overrides)
    return settings.model_dump(mode="json", exclude_unset=True)


def _with_paths(value: Any, moved: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_paths(entry, moved) for key, entry in value.items()}
    if isinstance(value, list):
        return [_with_paths(item, moved) for item in value]
    if isinstance(value, str) and value.startswith(("/", "~", ".")):
        return moved.get(value) or moved.get(expand_home(value), value)
    return moved.get(value, value) if isinstance(value, str) else value


def _images(resolution: Resolution) -> Iterator[str]:
    """A path in a setting can be changed for the host, and one in a row cannot."""
    for stage, paths in resolution.images.items():
        sources = (Path(expand_home(named)) for named in resolution.inputs.get(stage, ()))
        absolute = next((path for path in paths if Path(path).is_absolute()), None)
        if absolute and not any(source.is_absolute() for source in sources):
            raise UserError(
                f"A row names {absolute}, which would not be at that path on another machine. "
                "Write the paths of images relative to their data file."
            )
        yield from paths


def _modules(request: RunRequest) -> Iterator[tuple[str, Path]]:
    """The user's code. A module from outside the workspace goes to its top, under its name."""
    root, resolution = request.layout.root, request.resolution
    callbacks = [one for name in resolution.settings.train.callbacks if (one := source_of(name))]
    for source, snapshot in (
        resolution.code.snapshots | Code.take(root, callbacks).snapshots
    ).items():
        is_file = source.endswith(".py")
        if is_file and (Path(source).is_absolute() or ".." in Path(source).parts):
            raise UserError(
                f"{source} would not be at that path on another machine. Keep it in the workspace, "
                "and name it from there."
            )
        if is_file:
            yield PurePath(source).as_posix(), root / source
        for module in snapshot.modules:
            if module.path.is_relative_to(root) and "site-packages" not in module.path.parts:
                yield module.path.relative_to(root).as_posix(), module.path
            else:
                ending = "/__init__.py" if module.path.name == "__init__.py" else ".py"
                yield module.name.replace(".", "/") + ending, module.path


def _stored(request: RunRequest, there: Inventory) -> Iterator[Path]:
    """A dry run counts only with a finished model: until then, the host has to time itself."""
    layout = request.layout
    store, run = Store(layout), fingerprint(layout)
    yield layout.runs / run / RECORD
    if request.resolution.settings.storage:
        return
    keys = [Outputs(layout).key(stage) for stage in DATA_STAGES]
    if has_trained_model(layout):
        known = {result.key for result in there.results}
        keys += [r.key for r in store.results() if r.key.startswith(run) and r.key not in known]
    results: Iterable[StageResult] = filter(None, map(store.retrieve, keys))
    for result in results:
        yield from (*store.files(result).values(), store.folder(result.key) / MANIFEST)


def _resumable(run_folder: Path, above: int) -> list[Path]:
    newer = (path for path in reversed(list_checkpoints(run_folder)) if step_of(path) > above)
    newest = next((path for path in newer if not find_damage(path)), None)
    return _with_best(newest) if newest else []


def _with_best(checkpoint: Path) -> list[Path]:
    """Its files, and those of the checkpoint that the run would export."""
    best = checkpoint.with_name(f"step-{Manifest.of(checkpoint).best_step}")
    return [path for one in (best, checkpoint) for path in one.rglob("*") if path.is_file()]
