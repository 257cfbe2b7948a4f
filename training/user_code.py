"""A user's own function or class, named in a setting as `file.py:name` or `module:name`."""

import sys
import traceback
from collections.abc import Generator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from .digests import text_digest
from .errors import FourneeError, UserError, did_you_mean


def load_user_code(name: str, setting: str) -> Any:
    """The function or class that `name` stands for. `setting` says where it was given."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise UserError(f"{setting}: write {name} as file.py:name or module:name.")
    file = user_file(name)
    if file and not Path(file).is_file():
        raise UserError(f"{setting}: there is no file {file}.")
    with explaining(f"{setting}: {source} cannot be loaded"):
        module = _run_file(Path(file).resolve()) if file else import_module(source)
    if not callable(getattr(module, attribute, None)):
        close = did_you_mean(attribute, dir(module))
        raise UserError(f"{setting}: {source} has no function or class {attribute}.{close}")
    return getattr(module, attribute)


def user_file(name: str) -> str | None:
    """The file in `file.py:name`, whose content belongs in the identity of a stage that runs it."""
    source = name.rpartition(":")[0]
    return source if source.endswith(".py") else None


@contextmanager
def explaining(failure: str) -> Generator[None]:
    """Turn whatever a user's code raises into one message, which starts with `failure`."""
    try:
        yield
    except FourneeError:
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        own = frame.filename == __file__ or frame.filename.startswith("<")
        where = "" if own else f" ({Path(frame.filename).name} line {frame.lineno})"
        raise UserError(
            f"{failure}: {type(error).__name__}: {error}{where}. Fix it, and run the same command."
        ) from error


def _run_file(path: Path) -> ModuleType:
    module = ModuleType(f"fournee_user_{text_digest(str(path), 12)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look for it there
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours, as a script can
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # a .pyc could hide a fresh edit
    return module
