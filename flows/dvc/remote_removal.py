"""Deleting one experiment from `storage`.

`dvc gc --cloud` keeps only what this workspace knows of, so it would delete the models of every
other machine. Here the bucket itself says who needs each file.
"""

import json
from collections import defaultdict
from functools import cache
from multiprocessing.pool import ThreadPool

import yaml

from fournee.training.network.bucket import Bucket

from ...tasks.workspace.lockfile import Entry, parse
from ...training.errors import UserError
from .remote import TRANSFERS, Inventory


def remove_from_storage(name: str, storage: str) -> int:
    """Returns the bytes freed. If it is cut short, a second call deletes the rest."""
    bucket = Bucket.at(storage)
    bucket.probe()
    sizes = bucket.sizes()
    needs = _needs(bucket, set(sizes))
    unshared = needs.pop(name, set()).difference(*needs.values())
    checkpoints = {key for key in sizes if key.startswith(f"checkpoints/{name}/")}
    doomed = (unshared | checkpoints) & sizes.keys()
    with ThreadPool(TRANSFERS) as pool:
        for turn in sorted(set(map(_turn, doomed))):
            pool.map(bucket.delete, [key for key in doomed if _turn(key) == turn])
    return sum(sizes[key] for key in doomed)


def _turn(key: str) -> int:
    """A checkpoint's manifest goes before its files. What names DVC's files goes after them."""
    if key.startswith("checkpoints/"):
        return 0 if key.endswith("/checkpoint.json") else 1
    if key.startswith("dvc/files/"):
        return 2 if key.endswith(".dir") else 1
    return 3


def _needs(bucket: Bucket, keys: set[str]) -> dict[str, set[str]]:
    """The keys of each experiment: its inventory has the present results, the run cache all."""

    @cache
    def objects(digest: str) -> set[str]:
        key = f"dvc/files/md5/{digest[:2]}/{digest[2:]}"
        listing = json.loads(bucket.read(key) or b"[]") if digest.endswith(".dir") else []
        return {key}.union(*(objects(entry["md5"]) for entry in listing))

    def read(key: str) -> tuple[str, set[str]]:
        content = bucket.read(key) or b""
        try:
            if key.startswith("experiments/"):
                stages = Inventory.model_validate_json(content).stages.values()
                owner = key.removeprefix("experiments/").removesuffix(".json")
                return owner, {key, *(f"dvc/{file}" for files in stages for file in files)}
            run = parse(content)
            owner = str(run["cmd"]).rpartition(" ")[2].strip("'")  # a stage's last argument
            return owner, {key}.union(*map(objects, Entry.of(run).outs.values()))
        except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
            raise UserError(
                f"{bucket.url}/{key} is unreadable, so the files that it needs are unknown, and "
                "nothing was deleted. Delete that object first."
            ) from None

    needs: dict[str, set[str]] = defaultdict(set)
    records = [key for key in keys if key.startswith(("experiments/", "dvc/runs/"))]
    with ThreadPool(TRANSFERS) as pool:
        for owner, needed in pool.map(read, [key for key in records if not key.endswith("/")]):
            needs[owner] |= needed
    return needs
