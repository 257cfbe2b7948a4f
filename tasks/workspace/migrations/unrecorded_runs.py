"""Runs of earlier releases that can be recognised only by an experiment's settings.

A bucket had no record of a run's settings, and neither had 0.1 of any run but the current one.
Once such a run is found, it is recorded like any other.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ....training.errors import UserError
from ....training.network.bucket import Bucket
from ..identity.resolution import Resolution, parent_export
from ..layout import Layout
from ..resolved import RunRecord
from ..results.remote import in_parallel
from ..results.runs import stored_runs
from ..results.store import Store, train_key
from ..table import SHAPE_THE_MODEL
from . import legacy_results as legacy


@dataclass(frozen=True)
class _Place:
    """What an earlier release may have left of one experiment, here or in a bucket."""

    layout: Layout
    entries: list[legacy.Entry]
    read: legacy.Read
    checkpointed: set[str]  # fingerprints


def adopt_local_run(names: Sequence[Layout], resolution: Resolution) -> bool:
    """`names` are the experiment's own and its former ones. Returns whether a run was found."""

    def place(layout: Layout) -> _Place:
        entries = [entry for _, entry in legacy.run_cache_entries(layout.root, layout.name)]
        saved = {path.parent.name for path in layout.checkpoints.glob("*/step-*")}
        return _Place(layout, entries, legacy.cache_reader(layout.root), saved)

    return not resolution.run.data and any(_adopt(place(name), resolution) for name in names)


def adopt_bucket_run(layout: Layout, resolution: Resolution, bucket: Bucket) -> bool:
    """Also finds the result of a legacy run that this machine knows only as begun."""
    run, read = resolution.run, (bucket / "dvc").read
    if run.data and (run.edition > 3 or Store(layout).find(train_key(run.fingerprint))):
        return False
    listed: list[str] = []
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        listed = _inventory(bucket.read(f"experiments/{layout.name}.json") or b"{}")
    entries = (legacy.Entry.parse(read(path)) for path in listed if path.startswith("runs/"))
    keys = (key.split("/") for key in (bucket / "checkpoints" / layout.name).names())
    saved = {parts[0] for parts in keys if parts[1:] and parts[1].startswith("step-")}
    return _adopt(_Place(layout, list(filter(None, entries)), read, saved), resolution)


def _adopt(place: _Place, resolution: Resolution) -> bool:
    layout, begun = place.layout, resolution.run.data and resolution.run.fingerprint
    recorded = {run.record.fingerprint for run in stored_runs(layout)} - {begun}
    if not (place.entries or place.checkpointed - recorded):
        return False
    origin = parent_export(layout.root, resolution.parent)
    for edition, written in _legacy_identities(layout.root, resolution):
        fingerprint = legacy.legacy_fingerprint(written, origin)
        if fingerprint in recorded or begun not in (None, fingerprint):
            continue
        entries = legacy.matching_entries(layout.name, written, origin, place.entries, place.read)
        if "train" in entries or fingerprint in place.checkpointed:
            identities = {stage: resolution.identities_under(edition)[stage] for stage in written}
            identities["train"] = legacy.as_checkpoints_know_it(identities["train"], written)
            run = RunRecord(
                fingerprint=fingerprint,
                edition=edition,
                identities=identities,
                parent_export=origin.content,
            )
            legacy.import_run(layout, run, legacy.files_by_stage(entries, place.read))
            return True
    return False


def _legacy_identities(
    root: Path, resolution: Resolution
) -> Iterator[tuple[int, legacy.LegacyIdentities]]:
    """What each earlier edition wrote for these settings."""
    digests = legacy.digests_then_and_now(root, resolution.settings)
    for edition in (3, 2):
        written = {}
        for stage in SHAPE_THE_MODEL:
            own = resolution.identities_under(edition)[stage]
            fields = {"format": 1} | own.model_dump(include={"version", "settings", "contents"})
            if edition == 3:
                fields |= {"edition": edition} | ({"pins": own.pins} if own.pins else {})
            then = {now: then for then, now in digests[stage].items()}
            written[stage] = legacy.with_digests(fields, then)
        yield edition, written


def legacy_keys_by_experiment(bucket: Bucket, keys: set[str]) -> dict[str, set[str]]:
    """The objects that each experiment's inventory and run-cache entries need."""
    read = (bucket / "dvc").read

    def needs(key: str) -> tuple[str, set[str]]:
        content = bucket.read(key) or b""
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            if key.startswith("experiments/"):
                return Path(key).stem, {key, *(f"dvc/{path}" for path in _inventory(content))}
            if entry := legacy.Entry.parse(content):
                return entry.experiment, {key, *(f"dvc/{path}" for path in entry.objects(read))}
        raise unreadable(bucket, key)

    records = (key for key in keys if key.startswith(("experiments/", "dvc/runs/")))
    needed = defaultdict(set)
    for name, own in in_parallel(needs, [key for key in records if not key.endswith("/")]):
        needed[name] |= own
    return needed


def unreadable(bucket: Bucket, key: str) -> UserError:
    return UserError(
        f"{bucket.url}/{key} is unreadable, so the files that it needs are unknown, and nothing "
        "was deleted. Delete that object first."
    )


def _inventory(content: bytes) -> list[str]:
    """The paths under dvc/ that experiments/NAME.json lists."""
    return [path for paths in json.loads(content)["stages"].values() for path in paths]
