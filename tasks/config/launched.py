"""launched.yaml: the state that Fournée records, since it never rewrites params.yaml."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse
from pathlib import Path

import yaml
from pydantic import BaseModel, ValidationError

from ...training.disk.files import write_atomically, write_privately
from ...training.disk.stored import Record, StoredRecord
from ...training.errors import UserError
from ...training.settings.private import is_private_override
from ...training.system.locks import file_lock
from .document import Loader

FILE = "launched.yaml"
_PRIVATE = ".fournee/launched.json"
_FORMAT = 2  # adds pinned_presets; a file without any is still written as format 1
_HEADER = """\
# Written by Fournée, and read by dvc.yaml. Commit it with dvc.lock.
#   launched  presets and overrides that were run; `fournee remove NAME` forgets one
#   parents   the experiments that start from another's export
#   pins      Hub commits as of their first use; delete a line to move on to the newest
"""
_PRESETS_HEADER = """\
# Built-in presets as of their first use; delete one to move on to the installed release's.
"""


class Variant(Record):
    """A launched experiment: what it extends, and its overrides as they were typed."""

    extends: str
    overrides: tuple[str, ...] = ()


class Launched(BaseModel):
    format: int = 1
    launched: dict[str, Variant] = {}
    parents: dict[str, str] = {}
    pins: dict[str, str] = {}
    pinned_presets: dict[str, str] = {}

    def private_overrides(self) -> dict[str, list[str]]:
        found = {n: [*filter(is_private_override, v.overrides)] for n, v in self.launched.items()}
        return {name: overrides for name, overrides in found.items() if overrides}

    def as_yaml(self) -> str:
        # DVC merges `experiments` with params.yaml's. Empty entries cannot clash with the user's.
        fields = self.model_dump(mode="json", exclude={"pinned_presets"}) | {
            "format": _FORMAT if self.pinned_presets else 1,
            "experiments": {name: {} for name in self.launched},
        }
        for variant in fields["launched"].values():
            variant["overrides"] = [*filterfalse(is_private_override, variant["overrides"])]
        dump = partial(yaml.dump, Dumper=_Dumper, allow_unicode=True, sort_keys=False)
        text = _HEADER + dump(fields)
        if self.pinned_presets:
            text += _PRESETS_HEADER + dump({"pinned_presets": self.pinned_presets}, sort_keys=True)
        return text


class _PrivateOverrides(StoredRecord):
    """The overrides that launched.yaml must not hold, by experiment. Git ignores them."""

    overrides: dict[str, list[str]] = {}


class _Dumper(yaml.SafeDumper):
    """Quotes what DVC's newer YAML would read as a number, such as the commit 123e45."""

    def represent_text(self, text: str) -> yaml.Node:
        style = "|" if text.endswith("\n") else "'" if text[:1].isdigit() else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def read_launched(root: Path) -> Launched:
    try:
        fields = yaml.load((root / FILE).read_bytes(), Loader) or {}
        kept = {key: value for key, value in fields.items() if value is not None}
        launched = Launched.model_validate(kept)
    except FileNotFoundError:
        return Launched()
    except (yaml.YAMLError, ValidationError, AttributeError):
        raise UserError(
            f"{FILE} is damaged. Restore it from git, or delete it: launching its experiments "
            "again finds their results in the cache."
        ) from None
    if launched.format > _FORMAT:
        raise UserError(f"{FILE} was written by a newer Fournée. Upgrade Fournée.")
    for name, private in _read_private(root).items():
        if variant := launched.launched.get(name):
            public = filterfalse(is_private_override, variant.overrides)
            launched.launched[name] = variant.model_copy(update={"overrides": (*public, *private)})
    return launched


def _read_private(root: Path) -> dict[str, list[str]]:
    return _PrivateOverrides.read(root / _PRIVATE).overrides if (root / _PRIVATE).exists() else {}


@contextmanager
def editing_launched(root: Path) -> Iterator[Launched]:
    """Change the record in place. It is written back if it differs, one process at a time."""
    with file_lock(root / ".fournee" / "launched.lock"):
        launched = read_launched(root)
        yield launched
        if (private := launched.private_overrides()) != _read_private(root):
            write_privately(root / _PRIVATE, _PrivateOverrides(overrides=private).model_dump_json())
        path, text = root / FILE, launched.as_yaml()
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            write_atomically(path, text)
