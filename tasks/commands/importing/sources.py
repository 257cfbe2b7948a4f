"""Data sets, as the arguments of `datasets.load_dataset` name them."""

import re
from contextlib import suppress
from typing import Any

from ....training.data.sources.formats import read_records
from ....training.data.sources.locations import list_files
from ....training.data.sources.records import RawRecord
from ....training.errors import UserError
from ....training.settings.data import Source
from .options import RecipeOptions

SourceSettings = dict[str, Any]

_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_USUAL_TURN_KEYS = ("role", "from", "speaker", "content", "value", "text")
PLAIN_TEXT = (
    "Plain text is joined and cut into full blocks of max_length tokens, and a batch counts those."
)


def loaded(
    entry: RecipeOptions, path_key: str = "path", subset_key: str = "name", split_key: str = "split"
) -> list[SourceSettings]:
    path = entry.require(path_key, str)
    entry.used("data", path_key)
    files = [] if entry.holds("data_files", dict) else entry.items("data_files", str)
    if files and path in _BUILDERS:
        entry.used("data", "data_files")
        return [{"source": name, **split_of(entry, split_key)} for name in files]
    if files and not is_on_hub(path):
        entry.used("data", "data_files")
        return [{"source": f"{path}/{name}", **split_of(entry, split_key)} for name in files]
    entry.lose("the whole split is read; download these files and name them", "data_files")
    source = {"source": path, **split_of(entry, split_key)}
    if is_on_hub(path):
        source |= {"subset": entry.get(subset_key, str), "revision": entry.get("revision", str)}
        entry.used("data", subset_key, "revision")
    elif re.fullmatch(r"[\w-]+", path):
        entry.draft.note(f"If {path} is on the Hub, write it with its owner, as OWNER/{path}.")
    return [source]


def is_on_hub(path: str) -> bool:
    return Source.model_construct(source=path).place == "hub"


def local_columns(settings: SourceSettings) -> set[str]:
    """The first record's columns, if the source is on this machine. No network is used."""
    source = Source.model_construct(source=settings["source"], split=settings["split"])
    with suppress(UserError):
        for file in list_files(source)[:1] if source.place == "local" else []:
            with file.open() as (stored, _):
                first = next(read_records(stored, file.name, source, lambda _: True, set), None)
                return set(first.fields) if isinstance(first, RawRecord) else set()
    return set()


def split_of(entry: RecipeOptions, key: str, default: str = "train") -> SourceSettings:
    spelt = entry.get(key, str, default)
    name = re.split(r"[\[+]", spelt)[0].strip()
    first_rows = re.fullmatch(r"[^\[+]+\[0?:([1-9]\d{0,15})\]", spelt)
    entry.used("data", key)
    if name != spelt and not first_rows:
        entry.lose(f"all of the split {name} is read; data.limit.rows takes fewer", key)
    limit = first_rows and {"rows": int(first_rows[1])}
    return {"split": None if name == "train" else name, "limit": limit}


def turn_keys(entry: RecipeOptions, *keys: str) -> None:
    """The keys that say what a turn calls its role and its content."""
    for key in keys:
        if entry.get(key, str) in _USUAL_TURN_KEYS:
            entry.skip("the shape of a chat is recognised", key)
        else:
            entry.lose("a turn needs role and content, or from and value: rename them", key)


def set_data(
    file: RecipeOptions, train: list[SourceSettings], held_out: list[SourceSettings], size_key: str
) -> None:
    """The tools train on every row that is not asked to be held out, and so does the import."""
    train, held_out = [*map(_compact, train)], [*map(_compact, held_out)]
    alone = {f"data.{key}": value for key, value in train[0].items() if key != "weight"}
    named: dict[str, Any] = {"data.mix": train} if len(train) > 1 else alone
    if held_out:
        named["data.validation_source"] = held_out[0]
    file.draft.settings.update(named)
    file.draft.given.update(named)
    if len(held_out) > 1:
        file.draft.note("Only the first of the evaluation sets is used.")
    if not held_out:
        file.carry(size_key, "data.validation_size", float, 0.0)
    file.set("data.test_size", 0)
    file.set("data.deduplicate", False)
    file.draft.note(
        "No test rows are held out, as there. For a verdict on unseen rows, remove test_size."
    )


def _compact(source: SourceSettings) -> SourceSettings:
    inner = {k: _compact(v) if isinstance(v, dict) else v for k, v in source.items()}
    return {key: value for key, value in inner.items() if value not in (None, {})}
