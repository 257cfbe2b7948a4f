"""A user's own function or class, named in a setting as `file.py:name` or `module:name`."""

import sys
import traceback
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from ..disk.digests import text_digest
from ..errors import FourneeError, UserError, did_you_mean
from .importer import SnapshotFinder, SnapshotLoader
from .snapshot import Module, Snapshot

__all__ = [
    "Snapshot",
    "code_digest",
    "instance_of",
    "load_user_code",
    "pinning",
    "snapshot_of",
    "source_of",
    "user_code_errors",
    "user_file",
]

_T = TypeVar("_T")

_finder = SnapshotFinder()
_pinned: dict[str, Snapshot] = {}


def load_user_code(name: str, setting: str, snapshot: Snapshot | None = None) -> Any:
    """The function or class that `name` stands for. `setting` says where it was given."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise UserError(f"{setting}: write {name} as file.py:name or module:name.")
    held = {module.path: module for one in _pinned.values() for module in one.modules}
    modules = [held.get(one.path, one) for one in (snapshot or snapshot_of(name)).modules]
    if user_file(name) and not modules:
        raise UserError(f"{setting}: there is no file {source}.")
    _finder.serve(modules, sealed=bool(snapshot))
    for folder in [modules[0].path.parent, Path.cwd()] if user_file(name) else [Path.cwd()]:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # it may import its neighbours, as a script can
    with user_code_errors(f"{setting}: {source} cannot be loaded"):
        module = _run_file(modules[0]) if user_file(name) else import_module(source)
    if not callable(getattr(module, attribute, None)):
        close = did_you_mean(attribute, dir(module))
        raise UserError(f"{setting}: {source} has no function or class {attribute}.{close}")
    return getattr(module, attribute)


def instance_of(name: str, kind: type[_T], setting: str, public_name: str = "") -> _T:
    """An instance of the user's subclass of `kind`, which takes no arguments."""
    made = load_user_code(name, setting)
    if not (isinstance(made, type) and issubclass(made, kind)):
        base = public_name or kind.__name__
        raise UserError(f"{setting}: {name} must subclass fournee.training.{base}.")
    with user_code_errors(f"{setting}: {name} cannot be made with no arguments"):
        return made()


def snapshot_of(name: str) -> Snapshot:
    """The code behind `name`: as it is pinned, or else as it is now."""
    source = source_of(name)
    return _pinned.get(source) or Snapshot.take(source, Path.cwd())


def code_digest(name: str) -> str:
    return snapshot_of(name).digest


@contextmanager
def pinning(snapshots: Mapping[str, Snapshot]) -> Generator[None]:
    """Inside the block, each of these files or modules is loaded from its snapshot."""
    _pinned.update(snapshots)
    for snapshot in snapshots.values():
        _finder.serve(snapshot.modules, sealed=True)
    try:
        yield
    finally:
        _pinned.clear()
        _finder.clear()


def source_of(name: str) -> str:
    """The file or module in `name`. A built-in's name has none."""
    return name.rpartition(":")[0]


def user_file(name: str) -> str | None:
    """The file in `file.py:name`."""
    source = source_of(name)
    return source if source.endswith(".py") else None


@contextmanager
def user_code_errors(failure: str) -> Generator[None]:
    """Turn any exception from a user's code into a UserError that starts with `failure`."""
    try:
        yield
    except FourneeError:
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        own = frame.filename.startswith(("<", str(Path(__file__).parent)))
        where = "" if own else f" ({Path(frame.filename).name} line {frame.lineno})"
        raise UserError(
            f"{failure}: {type(error).__name__}: {error}{where}. Fix it, and run the same command."
        ) from error


def _run_file(script: Module) -> ModuleType:
    module = ModuleType(f"fournee_user_{text_digest(str(script.path), 12)}")
    module.__file__ = str(script.path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look for it there
    SnapshotLoader(script).exec_module(module)
    return module
