"""The user's side of rejection sampling: their prompts and their scoring function."""

import hashlib
import importlib.util
import math
import sys
import traceback
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsFloat

from ..data.reading.listings import parse_rows
from ..errors import FourneeError, UserError, did_you_mean
from ..settings.evaluation import GenerationTest
from ..stored import Record

Row = dict[str, Any]


class Reward(Record):
    value: float
    identity: str
    """Two answers to one prompt with the same identity count as the same answer."""


@dataclass(frozen=True)
class Scorer:
    name: str
    digest: str
    function: Callable[[str, Row], Any]

    def __call__(self, answer: str, row: Row) -> Reward | None:
        with _explaining(f"{self.name} failed on the answer {answer[:200]!r}"):
            returned = self.function(answer, dict(row))
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        value, identity = returned if is_pair else (returned, answer.strip())
        if value is None:
            return None
        if not isinstance(value, SupportsFloat):
            raise UserError(
                f"{self.name} returned {returned!r:.80}. Return a number, a pair of a number and "
                "the answer's canonical form, or None for an invalid answer."
            )
        reward = float(value)
        return Reward(value=reward, identity=str(identity)) if math.isfinite(reward) else None


def load_scorer(name: str) -> Scorer:
    file, _, function = name.rpartition(":")
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location("fournee_scorer", path)
    if not path.is_file() or not spec or not spec.loader:
        raise UserError(f"rounds.scorer: there is no file {file}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours, as a script can
    source = path.read_bytes()
    with _explaining(f"{file} cannot be loaded"):
        exec(compile(source, path, "exec"), vars(module))  # a .pyc could hide an edit just made
    if not callable(getattr(module, function, None)):
        close = did_you_mean(function, dir(module))
        raise UserError(f"rounds.scorer: {file} has no function {function}.{close}")
    return Scorer(name, hashlib.sha256(source).hexdigest(), getattr(module, function))


def read_prompts(path: str) -> list[Row]:
    """Rows that have a sound `prompt`. Their other keys are the scorer's business."""

    def checked(row: Row) -> Row:
        if "prompt" not in row:
            raise ValueError(f"no prompt among its keys ({', '.join(row)})")
        return row | GenerationTest(prompt=row["prompt"]).model_dump(include={"prompt"})

    return parse_rows(path, checked)


@contextmanager
def _explaining(failure: str) -> Generator[None]:
    try:
        yield
    except FourneeError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        own = frame.filename == __file__
        where = "" if own else f" ({Path(frame.filename).name} line {frame.lineno})"
        raise UserError(
            f"{failure}: {type(error).__name__}: {error}{where}. Fix it, and run the same command."
        ) from error
