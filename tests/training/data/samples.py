"""Writes small sources, and reads them as the stages do."""

import json
import re
from contextlib import suppress

import yaml

from fournee.training.data.shapes.cleaning import Kept
from fournee.training.data.sources.records import BadRow
from fournee.training.data.splits.download import gather_rows
from fournee.training.data.splits.reading import Bookmark, read_source
from fournee.training.settings.data import DataSettings, Source

WHOLE = {"validation_size": 0, "test_size": 0}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def numbered(count, word="question"):
    return [{"prompt": f"{word} {n}", "completion": f"answer {n}"} for n in range(count)]


def as_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(path, content):
    """Records go in as JSONL, and text as UTF-8 with its line ends untouched."""
    content = as_jsonl(content) if isinstance(content, list) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def outcomes(path, **settings):
    batches = read_source(Source(source=str(path), **settings), Bookmark())
    return [outcome for batch, _ in batches for outcome in batch]


def rows(path, **settings):
    """Fails on a bad row."""
    found = outcomes(path, **settings)
    assert not [outcome for outcome in found if isinstance(outcome, BadRow)]
    return [outcome.row for outcome in found if isinstance(outcome, Kept)]


def pairs(path, **settings):
    return [tuple(turn["content"] for turn in row.messages) for row in rows(path, **settings)]


def faults(path, **settings):
    found = outcomes(path, **settings)
    return [f"{bad.where}: {bad.reason}" for bad in found if isinstance(bad, BadRow)]


def advice_in(error, **fillings):
    """Each `data.KEY: VALUE` of a message, as settings. `fillings` replace its COLUMN or VALUE."""
    found, text = [], str(error)
    for match in re.finditer(r"data\.(\w+): ", text):
        rest = text[match.end() :]
        for blank, values in fillings.items():
            for value in values:
                rest = rest.replace(blank, json.dumps(value), 1)
        found.append({match[1]: _first_value(rest)})
    return found


def _first_value(text):
    for end in re.finditer(r"[]}]" if text[0] in "[{" else r"\w\b", text):
        with suppress(yaml.YAMLError):
            return yaml.safe_load(text[: end.end()])
    raise AssertionError(f"not YAML: {text}")


def gather(folder, source=None, **settings):
    return gather_rows(DataSettings(source=source and str(source), **settings), folder)
