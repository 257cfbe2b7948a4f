"""An experiment's files in outputs/ and prepared/, which are links to results in the store.

A stage is done when its manifest has the key that the stage has now, and its files are those that
the manifest lists. Only content counts: an edit through one hard link changes them all.
"""

import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from ....training.disk.digests import digest_of
from ....training.disk.files import set_aside, write_atomically
from ..layout import Layout, experiments_in
from ..resolved import ParentExport, Resolved, data_key
from ..table import DATA_STAGES, EACH, STAGES
from . import dvc_repo
from .runs import record_current_run
from .store import MANIFEST, Fetch, StageResult, Store, files_at, link, results_in, train_key

log = logging.getLogger(__name__)


class Outputs:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.store = layout, Store(layout)

    def key(self, stage: str, resolved: Resolved | None = None) -> str:
        """Names the result that the stage has to have, given the results before it."""
        resolved = resolved or Resolved.read(self.layout.settings)
        identities, run = resolved.identities, resolved.run
        if stage in DATA_STAGES:
            return data_key(stage, identities, ParentExport.of(self.layout).content)
        if stage == "train":
            return train_key(run.fingerprint)
        deps = (EACH.identity(stage), *STAGES[stage].deps)
        inputs = {
            f"{of}'s identity": identity.digest
            for of, identity in identities.items()
            if EACH.identity(of) in deps or EACH.identities in deps
        }
        for earlier in takewhile(stage.__ne__, STAGES):
            files = manifest.files if (manifest := self.manifest(earlier)) else {}
            for name, path in _paths(EACH, earlier, files).items():
                if any(map(path.is_relative_to, deps)):
                    inputs[name] = files[name]
        return f"{run.fingerprint}/{stage}-{digest_of([self.layout.name, inputs])}"

    def manifest(self, stage: str) -> StageResult | None:
        return StageResult.at(self.layout.manifest(stage))

    def manifests(self) -> list[StageResult]:
        return list(results_in(map(self.layout.manifest, STAGES)))

    def done(self) -> list[str]:
        """The stages up to the first that is not done. It reads no output, so it is quick."""
        return list(takewhile(self._is_done, STAGES))

    def is_intact(self, stage: str) -> bool:
        """Whether it is done, and its files hold what it wrote."""
        if not (self._is_done(stage) and (manifest := self.manifest(stage))):
            return False
        found = self._found(stage)
        return found.keys() == manifest.files.keys() and self.store.digests(found) == manifest.files

    def restore(self, stage: str, fetch: Fetch | None = None) -> bool:
        """Link the stage's outputs from the store, if that has its result."""
        if not (result := self.store.retrieve(self.key(stage), fetch)):
            return False
        self.clear(stage)
        sources = self.store.files(result)
        for name, path in _paths(self.layout, stage, sources).items():
            link(sources[name], path)
        os.utime(self.store.folder(result.key) / MANIFEST)  # `history` shows the last one used
        self._declare(stage, result)
        return True

    def save(self, stage: str) -> None:
        """Make the files that the stage has just written its result."""
        found = self._found(stage)
        result = StageResult(key=self.key(stage), files=self.store.digests(found))
        if STAGES[stage].is_stored:
            self.store.replace(result, found)
        self._declare(stage, result)

    def note_failure(self, stage: str) -> None:
        """What a failed stage left is its own, so it need not be set aside."""
        with suppress(OSError):  # a full disk is for the stage itself to report
            left = StageResult(key="", files=self.store.digests(self._found(stage)))
            left.write(self.layout.manifest(stage))

    def clear(self, stage: str) -> None:
        self.secure([stage])
        self.layout.committed.unlink(missing_ok=True)
        for output in STAGES[stage].outputs(self.layout):
            if output.is_dir():
                shutil.rmtree(output)
            else:
                output.unlink(missing_ok=True)
        self.layout.manifest(stage).unlink(missing_ok=True)

    def secure(self, stages: Iterable[str] = STAGES) -> None:
        """Make it safe to delete the outputs: store the results, and set aside all else."""
        for stage in (stage for stage in stages if STAGES[stage].is_stored):
            self._set_aside_foreign_files(stage)
            self.adopt(stage)
            if (manifest := self.manifest(stage)) and self.store.drop_damaged_from_cache(manifest):
                self.layout.committed.unlink(missing_ok=True)
        record_current_run(self.layout)

    def adopt(self, stage: str) -> None:
        """Store a result that came another way, as by `git clone` and `dvc pull`."""
        if (manifest := self.manifest(stage)) and manifest.key:
            found = self._found(stage)
            digests = self.store.digests(found).items()
            intact = {name: found[name] for name, md5 in digests if manifest.files.get(name) == md5}
            self.store.add(manifest, intact)

    def commit_to_dvc(self) -> None:
        """Then `dvc repro` finds no work, and `dvc push` and `dvc metrics` have the results."""
        layout = self.layout
        if not (layout.root / "dvc.lock").exists():
            for experiment in experiments_in(layout.root):
                experiment.committed.unlink(missing_ok=True)
        if not layout.committed.exists():
            dvc_repo.overrule_dvcignore(layout)
            if dvc_repo.commit(layout, ["settings", "origin", *self.done()]):
                write_atomically(layout.committed, "")

    def _is_done(self, stage: str) -> bool:
        manifest, layout = self.manifest(stage), self.layout
        if not (manifest and manifest.key and manifest.key == self.key(stage)):
            return False
        return all(map(Path.is_file, _paths(layout, stage, manifest.files).values()))

    def _found(self, stage: str) -> dict[str, Path]:
        outputs = STAGES[stage].outputs(self.layout)
        return {name: path for output in outputs for name, path in files_at(output).items()}

    def _declare(self, stage: str, result: StageResult) -> None:
        self.store.drop_damaged_from_cache(result)
        self.layout.committed.unlink(missing_ok=True)
        result.write(self.layout.manifest(stage))
        record_current_run(self.layout)
        link_adapter(self.layout)

    def _set_aside_foreign_files(self, stage: str) -> None:
        found, root = self._found(stage), self.layout.root
        digests = self.store.digests(
            {n: path for n, path in found.items() if not path.is_symlink()}
        )
        own = manifest.files if (manifest := self.manifest(stage)) else {}
        foreign = [name for name in found if name not in digests or digests[name] != own.get(name)]
        if foreign:  # those of another stored result can simply be deleted
            stored = {file for result in self.store.results() for file in result.files.items()}
            foreign = [name for name in foreign if (name, digests.get(name)) not in stored]
        if foreign:
            moved = [set_aside(found[name], (self.layout.aside / name).parent) for name in foreign]
            log.warning(
                "%s is not as a stage made it, so it is now %s%s.",
                *(found[foreign[0]].relative_to(root), moved[0].relative_to(root)),
                f", with {len(moved) - 1} more beside it" if moved[1:] else "",
            )


def _paths(layout: Layout, stage: str, names: Iterable[str]) -> dict[str, Path]:
    """Where each of a result's files goes."""
    folders = {output.name: output.parent for output in STAGES[stage].outputs(layout)}
    tops = {name: name.partition("/")[0] for name in names}
    return {name: folders[top] / name for name, top in tops.items() if top in folders}


def link_adapter(layout: Layout) -> None:
    """A LoRA run's adapter is stored as a part of its model, and shown beside it."""
    places = (layout.model / "adapter", layout.model)
    found = next((place for place in places if (place / "adapter_config.json").is_file()), None)
    shown, target = layout.adapter, found and found.relative_to(layout.outputs)
    with suppress(OSError):  # a disk without links, or a file of the user's in its place
        if (
            shown.is_symlink()
            and shown.readlink() != target
            and shown.readlink().parts[0] == "model"
        ):
            shown.unlink()
        if target:
            shown.symlink_to(target, target_is_directory=True)
