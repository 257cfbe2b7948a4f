"""What the settings stage leaves for the others."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from fournee.training.disk.digests import digest_of
from fournee.training.disk.files import write_privately
from fournee.training.disk.stored import Record, StoredRecord

from ...training.errors import UserError, did_you_mean
from ...training.settings.experiment import Experiment
from ...training.settings.private import private_settings, with_values, without_private
from .job import Job
from .layout import Layout
from .table import RESUME_VARIABLE, STAGES

_PRIVATE = "private.json"
EARLIER_EDITION = 2
"""That of releases 0.1 and 0.2, whose identities did not name it."""


class Resolved(StoredRecord):
    """settings.json. It holds only the values that were given, so the defaults stay the code's."""

    format: int = 2
    settings: dict[str, Any]
    parent: str | None = None
    inputs: dict[str, dict[str, str]] = {}
    """For each stage, the local paths that it reads, with a digest of what it reads there."""
    code: dict[str, dict[str, str]] = {}
    """For each file or module of the user's that is named, a digest of it and of its imports."""

    def write(self, path: Path) -> None:
        private = _Private(settings=private_settings(self.settings))
        write_privately(path.with_name(_PRIVATE), private.model_dump_json(indent=2))
        StoredRecord.write(
            self.model_copy(update={"settings": without_private(self.settings)}), path
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        tracked, private = super().read(path), path.with_name(_PRIVATE)
        values = _Private.read(private).settings if private.exists() else {}
        return tracked.model_copy(update={"settings": with_values(tracked.settings, values)})


class _Private(StoredRecord):
    """The rest of settings.json, which git ignores."""

    settings: dict[str, Any]


class Identity(StoredRecord):
    """All that can change one stage's result, apart from the results of the stages before it."""

    version: int
    settings: dict[str, Any]
    contents: list[str] = []  # digests of the local files that it reads
    # Unless they are set, these two are not written: stored runs are found by that form.
    edition: int = Field(default=EARLIER_EDITION, exclude_if=lambda n: n == EARLIER_EDITION)
    pins: dict[str, str] = Field(default={}, exclude_if=lambda pins: not pins)
    """What settings name only loosely: the snapshot of the user's code, the teacher's commit."""

    def bare(self) -> Self:
        """As the earlier edition had it."""
        return self.model_copy(update={"edition": EARLIER_EDITION, "pins": {}})

    def text(self) -> str:
        """What its file holds."""
        return self.model_dump_json(indent=2) + "\n"


class Origin(StoredRecord):
    """origin.json: the export that an experiment starts from."""

    parent: str | None = None
    content: str | None = None

    @classmethod
    def of(cls, layout: Layout) -> Self:
        return cls.read(layout.origin) if layout.origin.exists() else cls()


class _Tokens(Record):
    """A part of `DataSummary`, whose module would make every command wait for numpy."""

    max_length: int


def load_job(root: Path, name: str) -> Job:
    layout = Layout(root, name)
    if "/" in name or not layout.settings.is_file():
        known = [path.parent.name for path in layout.state.parent.glob("*/settings.json")]
        advice = did_you_mean(name, known) or f" Start it with `fournee run {name}`."
        raise UserError(f"No experiment called {name} has run here.{advice}")
    resolved = Resolved.read(layout.settings)
    resume = os.environ.get(RESUME_VARIABLE)
    edition = Identity.read(layout.identity("train")).edition
    settings = Experiment.model_validate(resolved.settings).under(edition)
    with suppress(OSError, ValueError):  # until it is tokenized
        tokens = _Tokens.model_validate_json((layout.tokens / "summary.json").read_bytes())
        settings = settings.with_max_length(tokens.max_length)
    return Job(layout, settings, Path(resume) if resume else None, resolved.parent)


def stage_identity(layout: Layout, stage: str) -> str:
    """A digest of all that decides the result of `stage`, whatever the experiment is called."""
    return chain_digest(stage, lambda of: Identity.read(layout.identity(of)), Origin.of(layout))


def fingerprint(layout: Layout) -> str:
    """Names the run of the present identities, and the folder of its checkpoints."""
    return stage_identity(layout, "train")[:12]


def is_of_earlier_edition(layout: Layout) -> bool:
    return Identity.read(layout.identity("train")).edition == EARLIER_EDITION


def references_folder(layout: Layout) -> Path:
    """Named for the starting model, so that experiments which start from it share its scores."""
    identity = Identity.read(layout.identity("train"))
    parent = layout.origin.read_text() if layout.origin.exists() else None
    start = digest_of([identity.settings.get("model"), identity.contents, parent])
    return layout.shared_references / start


def chain_digest(stage: str, identity_of: Callable[[str], Identity], origin: Origin) -> str:
    parts: list[object] = [identity_of(stage).model_dump(mode="json")]
    parts += [chain_digest(earlier, identity_of, origin) for earlier in STAGES[stage].after]
    if stage == "tokenize":
        parts.append(origin.content)
    return digest_of(parts)
