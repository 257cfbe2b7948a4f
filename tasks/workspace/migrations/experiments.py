"""Brings the experiments of an earlier release's workspace into the store, once.

Checkpoints stay where they are, since a run keeps its fingerprint. An experiment's settings.json
is rewritten last, so a migration that is cut short is simply done again.
"""

import json
import logging
import shutil
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....training.disk.digests import digest_of
from ....training.errors import UserError
from ....training.system.locks import file_lock
from ...config.launched import read_launched
from ..identity.resolution import pins_of
from ..inputs.code import Code, sources_by_stage
from ..layout import Layout, experiments_in
from ..resolved import Identity, ParentExport, Resolved, RunRecord, last_resolved
from ..results.dvc_repo import listings, object_path
from ..results.outputs import Outputs
from ..results.runs import COMPLETION, SETTINGS, Completion
from ..results.store import StageResult, Store, files_at, link, train_key
from ..table import SHAPE_THE_MODEL, STAGES
from . import legacy_results as legacy

log = logging.getLogger(__name__)


def migrate_experiments(root: Path) -> None:
    if not any(map(_is_legacy, experiments_in(root))):
        return
    try:
        with file_lock(root / ".fournee" / "migration.lock"):
            locked = legacy.locked_entries(root)
            for layout in filter(_is_legacy, experiments_in(root)):
                with suppress(FileNotFoundError, ValueError):  # its next launch looks for its run
                    _Migration(layout, locked).run()
            for entry in (root / ".fournee" / "store").glob("*-*/files"):  # links of the outputs
                shutil.rmtree(entry.parent)
    except OSError as error:  # a read-only workspace can still be looked at
        log.warning("The workspace could not be upgraded: %s.", error.strerror)


def _is_legacy(layout: Layout) -> bool:
    resolved = last_resolved(layout)
    return bool(resolved and not resolved.run.fingerprint)


class _Migration:
    def __init__(self, layout: Layout, locked: list[legacy.Entry]) -> None:
        self.layout, self.store = layout, Store(layout)
        self.locked = [entry for entry in locked if entry.experiment == layout.name]
        self.cached = [entry for _, entry in legacy.run_cache_entries(layout.root, layout.name)]
        self.aliases = _read_json(layout.state / "aliases.json")
        self._read_cache = legacy.cache_reader(layout.root)

    def run(self) -> None:
        layout = self.layout
        for folder in sorted(layout.state.glob("runs/*/")):  # each is a workspace in small
            with suppress(FileNotFoundError, ValueError):
                self._import_earlier_run(Layout(folder, layout.name))
        resolved, written = self._convert(layout)
        resolved = self._import(resolved, self._entries(layout, written, self.cached))
        current = self._entries(layout, written, [])
        is_unpulled = "train" in current and not current["train"].files(self._read)
        if is_unpulled and not layout.model.exists():
            return  # a clone before `dvc pull`: the rest is done once the files are here
        self._write_manifests(resolved, current)
        for record in (*layout.state.glob("spent-*.json"), *layout.state.glob("length-*.json")):
            kind, _, fingerprint = record.stem.partition("-")
            link(record, layout.runs / fingerprint / f"{kind}.json")
            record.unlink()
        resolved.write(layout.settings)
        shutil.rmtree(layout.state / "runs", ignore_errors=True)
        for name in ("aliases.json", "left.json", "notice.txt"):
            (layout.state / name).unlink(missing_ok=True)

    def _write_manifests(self, resolved: Resolved, current: Container[str]) -> None:
        """The outputs of a stale stage get no key, and are only known as that stage's own."""
        outputs, locked = Outputs(self.layout), {entry.stage: entry for entry in self.locked}
        for stage in filter(locked.__contains__, STAGES):
            result = StageResult(key="", files=locked[stage].files(self._read) or {})
            if stage in current and (result.weights if stage == "train" else result.files):
                result = result.model_copy(update={"key": outputs.key(stage, resolved)})
            result.write(self.layout.manifest(stage))

    def _import_earlier_run(self, kept: Layout) -> None:
        resolved, written = self._convert(kept)
        finished = _read_json(kept.root / "result.json")
        fingerprint = resolved.run.fingerprint
        self._import(resolved, self._entries(kept, written, self.cached), finished.get("files"))
        if train := self.store.find(train_key(fingerprint)):
            self.store.add(train, _files_of(kept.summary, kept.history))
        if files := _files_of(kept.metrics, kept.answers):
            key = f"{fingerprint}/evaluate-migrated"
            self.store.add(StageResult(key=key, files=self.store.digests(files)), files)
        if train and finished:
            completion = Completion(number=finished["number"], finished=finished["finished"])
            completion.write(self.layout.runs / fingerprint / COMPLETION)

    def _import(
        self,
        resolved: Resolved,
        entries: Mapping[str, legacy.Entry],
        trained: dict[str, str] | None = None,
    ) -> Resolved:
        """Put the run into the store, if it has made steps."""
        layout, run = self.layout, resolved.run
        checkpoints = layout.checkpoints / run.fingerprint
        if (export := checkpoints / "export").exists():  # of a run that saved no checkpoints
            files = _files_of(*(path for path in export.iterdir() if path.stem != "checkpoint"))
            result = StageResult(key=train_key(run.fingerprint), files=self.store.digests(files))
            self.store.add(result, files)
        if trained or "train" in entries or export.exists() or any(checkpoints.glob("step-*")):
            files = {"train": trained or {}} | legacy.files_by_stage(entries, self._read)
            resolved = resolved.model_copy(update={"run": legacy.import_run(layout, run, files)})
            resolved.write(layout.runs / run.fingerprint / SETTINGS)
        return resolved

    def _entries(
        self, old: Layout, written: legacy.LegacyIdentities, more: list[legacy.Entry]
    ) -> dict[str, legacy.Entry]:
        entries = [*self.locked, *more]
        return legacy.matching_entries(old.name, written, ParentExport.of(old), entries, self._read)

    def _convert(self, old: Layout) -> tuple[Resolved, legacy.LegacyIdentities]:
        """The settings.json of `old` in today's form, and its identities as they were written."""
        resolved, origin = Resolved.read(old.settings), ParentExport.of(old)
        written = {path.stem: _read_json(path) for path in sorted(old.identities.glob("*.json"))}
        if not all(written.get(stage) for stage in SHAPE_THE_MODEL):
            raise ValueError("an identity is missing")
        edition, digests = written["train"].get("edition", 2), self._digests(resolved)
        identities = {
            stage: Identity.model_validate(
                legacy.with_digests(fields, digests.get(stage, {}))
                | {"format": 2, "edition": edition}
            )
            for stage, fields in written.items()
        }
        identities["train"] = self._train_identity(identities["train"], written, resolved)
        run = RunRecord(
            fingerprint=legacy.legacy_fingerprint(written, origin),
            edition=edition,
            identities={stage: identities[stage] for stage in SHAPE_THE_MODEL},
            parent_export=origin.content,
        )
        return resolved.model_copy(update={"identities": identities, "run": run}), written

    def _digests(self, resolved: Resolved) -> dict[str, dict[str, str]]:
        """aliases.json knows today's digests of files that have changed since."""
        digests = legacy.digests_then_and_now(self.layout.root, resolved.experiment)
        for alias in self.aliases.get("known", []):
            pairs = zip(alias["identity"]["contents"], alias["meaning"]["contents"], strict=False)
            digests[alias["stage"]] = {a: b for a, b in pairs if a != b} | digests[alias["stage"]]
        return digests

    def _train_identity(
        self, identity: Identity, written: legacy.LegacyIdentities, resolved: Resolved
    ) -> Identity:
        """Edition 2 named no import and no teacher's commit, so it is held to today's."""
        pins, root, settings = identity.pins, self.layout.root, resolved.experiment
        if identity.edition == 2:
            with suppress(UserError):
                pins = pins_of(
                    "train", settings, Code.take(root, sources_by_stage(settings)["train"])
                )
            if commit := read_launched(root).pins.get(f"model {settings.train.teacher}@main"):
                pins = {"teacher": commit} | pins
            key = digest_of([written[stage] for stage in SHAPE_THE_MODEL])
            pins = self.aliases.get("kept", {}).get(key, pins)
        return legacy.as_checkpoints_know_it(identity.model_copy(update={"pins": pins}), written)

    def _read(self, path: str) -> bytes | None:
        """A listing from DVC's cache or, if that has lost it, from the outputs themselves."""
        if content := self._read_cache(path):
            return content
        outputs = (output for stage in STAGES.values() for output in stage.outputs(self.layout))
        found = listings(self.store.digests(_files_of(*outputs)))
        return next((found[digest] for digest in found if object_path(digest) == path), None)


def _files_of(*outputs: Path) -> dict[str, Path]:
    return {name: path for output in outputs for name, path in files_at(output).items()}


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())
    return {}
