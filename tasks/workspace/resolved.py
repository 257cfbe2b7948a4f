"""What the settings stage leaves for the others: the settings, the identities and the run."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from ...training.disk.digests import digest_of
from ...training.disk.files import write_privately
from ...training.disk.stored import Record, StoredRecord
from ...training.errors import UserError, did_you_mean
from ...training.images.store import keep_features_in
from ...training.settings.experiment import Experiment
from ...training.settings.private import private_settings, with_values, without_private
from .job import Job
from .layout import Layout
from .table import DATA_STAGES, RESUME_VARIABLE

PRIVATE = "private.json"


class Identity(StoredRecord):
    """All that can change one stage's result, apart from the results of the stages before it."""

    format: int = 2
    edition: int
    version: int
    settings: dict[str, Any]
    """Those that are not at their defaults, with a digest in place of each path."""
    contents: list[str] = []
    """Digests of the local files that the stage reads."""
    pins: dict[str, str] = {}
    """What settings name only loosely: the user's code, the teacher's commit, the rows' images."""

    @property
    def digest(self) -> str:
        return digest_of(self.model_dump(mode="json", exclude={"format"}))


class TrainingData(Record):
    """The digests of the train and validation token stores. Test rows cannot change a run."""

    train: str = ""
    validation: str = ""
    learn_from: str | None = None

    @classmethod
    def at(cls, tokens: Path) -> Self | None:
        with suppress(OSError, ValueError):
            train, validation = (
                _StoreHeader.model_validate_json((tokens / split / "store.json").read_bytes())
                for split in ("train", "validation")
            )
            return cls(
                train=train.digest, validation=validation.digest, learn_from=train.learn_from
            )
        return None


class RunRecord(StoredRecord):
    """One training run. It keeps its fingerprint and its edition for good."""

    fingerprint: Annotated[str, Field(pattern=r"^([0-9a-f]{12})?$")]
    """Names its folders, here and in the bucket."""
    edition: int
    identities: dict[str, Identity] = {}
    """Those of the stages that shape the model."""
    parent_export: str | None = None
    data: TrainingData | None = None
    """None until the run has begun."""


class Resolved(StoredRecord):
    """settings.json. It holds only the values that were given, so the defaults stay the code's."""

    format: int = 3
    settings: dict[str, Any]
    parent: str | None = None
    inputs: dict[str, dict[str, str]] = {}
    """For each stage, the local paths that it reads, with a digest of what it reads there."""
    code: dict[str, dict[str, str]] = {}
    """For each file or module of the user's that is named, a digest of it and of its imports."""
    identities: dict[str, Identity] = {}
    run: RunRecord

    @property
    def experiment(self) -> Experiment:
        return Experiment.model_validate(self.settings).under(self.run.edition)

    def write(self, path: Path) -> None:
        private = _Private(settings=private_settings(self.settings))
        write_privately(path.with_name(PRIVATE), private.model_dump_json(indent=2))
        StoredRecord.write(
            self.model_copy(update={"settings": without_private(self.settings)}), path
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        tracked, private = super().read(path), path.with_name(PRIVATE)
        values = _Private.read(private).settings if private.exists() else {}
        return tracked.model_copy(update={"settings": with_values(tracked.settings, values)})

    @classmethod
    def upgrade(cls, fields: dict[str, Any], format: int) -> dict[str, Any]:
        """Enough to read a workspace that cannot be written to. migrations/ finds the run."""
        return fields | {"run": {"fingerprint": "", "edition": 2}}


class ParentExport(StoredRecord):
    """origin.json: the export that an experiment starts from."""

    parent: str | None = None
    content: str | None = None

    @classmethod
    def of(cls, layout: Layout) -> Self:
        return cls.read(layout.origin) if layout.origin.exists() else cls()


class _Private(StoredRecord):
    """The rest of settings.json, which git ignores."""

    settings: dict[str, Any]


# Parts of the library's records, whose modules would make every command wait for numpy.
class _StoreHeader(Record):
    digest: str
    learn_from: str = "answers"


class _DataSummary(Record):
    max_length: int


def load_job(root: Path, name: str) -> Job:
    layout = Layout(root, name)
    if "/" in name or not layout.settings.is_file():
        known = [path.parent.name for path in layout.state.parent.glob("*/settings.json")]
        advice = did_you_mean(name, known) or f" Start it with `fournee run {name}`."
        raise UserError(f"No experiment called {name} has run here.{advice}")
    return job_at(layout)


def job_at(layout: Layout) -> Job:
    keep_features_in(layout.image_features)
    resolved = Resolved.read(layout.settings)
    settings, resume = resolved.experiment, os.environ.get(RESUME_VARIABLE)
    with suppress(OSError, ValueError):  # until it is tokenized
        tokens = _DataSummary.model_validate_json((layout.tokens / "summary.json").read_bytes())
        settings = settings.with_max_length(tokens.max_length)
    return Job(layout, settings, Path(resume) if resume else None, resolved.parent)


def last_resolved(layout: Layout) -> Resolved | None:
    """None if the experiment has never run here, or if the file is damaged."""
    with suppress(FileNotFoundError, ValueError):
        return Resolved.read(layout.settings)
    return None


def current_run(layout: Layout) -> RunRecord:
    return Resolved.read(layout.settings).run


def fingerprint(layout: Layout) -> str:
    return current_run(layout).fingerprint


def data_key(stage: str, identities: Mapping[str, Identity], parent_export: str | None) -> str:
    """Names the result of a data stage, whichever experiment asks for it."""
    stages = DATA_STAGES[: DATA_STAGES.index(stage) + 1]
    parts = [identities[one].digest for one in stages]
    return f"{stage}-{digest_of([parts, parent_export if stage == 'tokenize' else None])}"


def references_folder(layout: Layout) -> Path:
    """Named for the starting model, so that experiments which start from it share its scores."""
    identity = current_run(layout).identities["train"]
    parent = layout.origin.read_text() if layout.origin.exists() else None
    start = digest_of([identity.settings.get("model"), identity.contents, parent])
    return layout.shared_references / start


def write_if_changed(record: StoredRecord, path: Path) -> bool:
    with suppress(OSError, ValueError):
        if type(record).read(path) == record:
            return False
    record.write(path)
    return True
