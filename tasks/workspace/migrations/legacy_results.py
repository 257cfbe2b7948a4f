"""How releases up to 0.2 named a run and kept its results, and how those enter the store.

A fingerprint was a hash of the identity files as they were spelt. A result was an entry of dvc.lock
or of DVC's run cache, found by the MD5 of each file that its stage had read.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic_core import to_json

from ....training.disk.digests import digest_of
from ....training.errors import UserError
from ....training.settings.experiment import Experiment
from ..identity.resolution import local_paths
from ..inputs.contents import Contents, every_file
from ..inputs.watching import TOKENIZING, files_read, is_not_weights
from ..layout import Layout
from ..resolved import Identity, ParentExport, RunRecord, TrainingData, data_key
from ..results.dvc_repo import cache_folder, listings, md5_of, object_path
from ..results.runs import add_run
from ..results.store import StageResult, Store, train_key
from ..table import DATA_STAGES, SHAPE_THE_MODEL, STAGES

LegacyIdentities = dict[str, dict[str, Any]]
"""The fields of each stage's identity file."""
Read = Callable[[str], bytes | None]
"""Reads a path in a DVC cache or remote."""

_TextLoader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # a digest may look like a number
_COMMAND = re.compile(r"stage\.sh (\w+) '([^']+)'")


@dataclass(frozen=True)
class Entry:
    """What a stage read and wrote: the MD5 of each path."""

    stage: str
    experiment: str
    deps: dict[str, str]
    outs: dict[str, str]

    @classmethod
    def of(cls, fields: Any) -> Self:
        command = _COMMAND.search(str(fields["cmd"]))
        deps, outs = (
            {file["path"]: file["md5"] for file in fields.get(kind) or [] if "md5" in file}
            for kind in ("deps", "outs")
        )
        return cls(command[1] if command else "", command[2] if command else "", deps, outs)

    @classmethod
    def parse(cls, content: bytes | None) -> Self | None:
        with suppress(yaml.YAMLError, AttributeError, KeyError, TypeError):
            return cls.of(yaml.load(content or b"", _TextLoader))
        return None

    def files(self, read: Read) -> dict[str, str] | None:
        """By their names in a result. None if a folder's listing is lost."""
        files = {}
        for path, digest in self.outs.items():
            name = Path(path).name
            if not digest.endswith(".dir"):
                files[name] = digest
            elif (listing := read(object_path(digest))) and f"{md5_of(listing)}.dir" == digest:
                files |= {f"{name}/{file['relpath']}": file["md5"] for file in json.loads(listing)}
            else:
                return None
        return files

    def objects(self, read: Read) -> set[str]:
        return set(map(object_path, [*self.outs.values(), *(self.files(read) or {}).values()]))


def locked_entries(root: Path) -> list[Entry]:
    with suppress(OSError, yaml.YAMLError, AttributeError, KeyError, TypeError):
        stages = yaml.load((root / "dvc.lock").read_bytes(), _TextLoader)["stages"]
        return list(map(Entry.of, stages.values()))
    return []


def run_cache_entries(root: Path, name: str = "") -> Iterator[tuple[Path, Entry]]:
    """Those of one experiment, or of all."""
    for path in filter(Path.is_file, cache_folder(root).glob("runs/*/*/*")):
        content = path.read_bytes()
        entry = Entry.parse(content) if name.encode() in content else None
        if entry and name in ("", entry.experiment):
            yield path, entry


def cache_reader(root: Path) -> Read:
    cache = cache_folder(root)
    return lambda path: (cache / path).read_bytes() if (cache / path).is_file() else None


def legacy_fingerprint(identities: LegacyIdentities, origin: ParentExport) -> str:
    before: list[str] = []
    for stage in SHAPE_THE_MODEL:
        parent = [origin.content] if stage == "tokenize" else []
        before = [digest_of([identities[stage], *before, *parent])]
    return before[0][:12]


def digests_then_and_now(root: Path, settings: Experiment) -> dict[str, dict[str, str]]:
    """For each stage, from a path's legacy digest to today's, which leaves out a README."""
    paths = [(stage, path) for _, stage, path in local_paths(settings)]
    for stage in ("tokenizer", "tokenize", "train"):
        named = (
            section for section in (settings.model, settings.tokenizer) if not section.revision
        )
        paths += [(stage, section.name) for section in named if section.name]
    contents, digests = Contents(root), {stage: {} for stage in STAGES}
    for stage, path in paths:
        with suppress(UserError):  # it has gone
            then = contents.digest(path, is_not_weights if stage in TOKENIZING else every_file)
            digests[stage][then] = contents.digest(path, files_read(root, stage, path))
    return digests


def with_digests(value: Any, digests: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: with_digests(entry, digests) for key, entry in value.items()}
    if isinstance(value, list):
        return [with_digests(item, digests) for item in value]
    return digests.get(value, value) if isinstance(value, str) else value


def as_checkpoints_know_it(train: Identity, written: LegacyIdentities) -> Identity:
    """They hold the `train` section as it was written, with the teacher's legacy digest."""
    section = {key: value for key, value in written["train"]["settings"].items() if key == "train"}
    return train.model_copy(update={"settings": train.settings | section})


def matching_entries(
    name: str,
    identities: LegacyIdentities,
    origin: ParentExport,
    entries: Iterable[Entry],
    read: Read,
) -> dict[str, Entry]:
    """By stage, the entries that were made from these identities and from each other."""
    layout, found = Layout(Path(), name), {}
    own = [entry for entry in entries if entry.experiment == name]
    written = {layout.identity(stage): fields for stage, fields in identities.items()}
    written[layout.origin] = origin.model_dump()
    known = {str(path): md5_of(to_json(one, indent=2) + b"\n") for path, one in written.items()}
    folder = {f"identity/{stage}.json": known[str(layout.identity(stage))] for stage in identities}
    known[str(layout.identities)] = next(iter(listings(folder)))
    for stage in STAGES:
        for entry in (entry for entry in own if entry.stage == stage):
            deps = {path: md5 for path, md5 in entry.deps.items() if path != str(layout.length)}
            if deps.items() <= known.items():
                found[stage] = entry
                inside = (entry.files(read) or {}).items()
                known |= entry.outs | {
                    str(top / file): md5
                    for file, md5 in inside
                    for top in (layout.prepared, layout.outputs)
                }
                break
    return found


def import_run(layout: Layout, run: RunRecord, files: Mapping[str, dict[str, str]]) -> RunRecord:
    """Record a run as begun, with the files of its data and train stages, by stage."""
    store, cache = Store(layout), cache_folder(layout.root)
    keys = {stage: data_key(stage, run.identities, run.parent_export) for stage in DATA_STAGES}
    for stage, key in (keys | {"train": train_key(run.fingerprint)}).items():
        result = StageResult(key=key, files=files.get(stage, {}))
        # A .dvcignore could keep the weights out of a cached model.
        if result.weights if stage == "train" else result.files:
            cached = {name: cache / object_path(md5) for name, md5 in result.files.items()}
            store.add(result, {name: path for name, path in cached.items() if path.is_file()})
    data = TrainingData.at(store.folder(keys["tokenize"]) / layout.tokens.name)
    add_run(layout, run := run.model_copy(update={"data": data or TrainingData()}))
    return run


def files_by_stage(entries: Mapping[str, Entry], read: Read) -> dict[str, dict[str, str]]:
    return {stage: files for stage, entry in entries.items() if (files := entry.files(read))}
