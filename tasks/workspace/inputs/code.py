"""The user's code of an experiment: one snapshot, taken at its launch, for all of its stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ....training.disk.cache_file import read_cached, write_cached
from ....training.disk.digests import text_digest
from ....training.disk.stored import Record
from ....training.errors import UserError
from ....training.settings.experiment import Experiment
from ....training.user_code import Snapshot, pinning, source_of
from ..layout import Layout
from ..resolved import Resolved


class Code(Record):
    root: Path
    snapshots: dict[str, Snapshot]  # by the file or module that a setting names

    @classmethod
    def take(cls, root: Path, sources: list[str]) -> "Code":
        return cls(root=root, snapshots={one: Snapshot.take(one, root) for one in sources})

    def digests(self) -> dict[str, dict[str, str]]:
        """For settings.json, which git tracks: a module outside the workspace goes by its name."""
        root = self.root.resolve()
        return {
            source: {
                str(m.path.relative_to(root) if m.path.is_relative_to(root) else m.name): (
                    text_digest(m.source, 16)
                )
                for m in snapshot.modules
            }
            for source, snapshot in self.snapshots.items()
        }

    def keep(self, layout: Layout) -> None:
        if self.snapshots and read_cached(_path(layout), Code) != self:
            write_cached(_path(layout), Code, self)


def sources_by_stage(settings: Experiment) -> dict[str, list[str]]:
    """The files and modules that can change each stage's result. Callbacks only observe."""
    train, metrics = settings.train, settings.evaluate.metrics
    named = {
        "train": [train.objective, train.best_by, *train.rewards],
        "evaluate": list(train.rewards) if metrics is None else metrics,
        "generate": [settings.rounds and settings.rounds.scorer],
    }
    return {
        stage: [source for name in names if name and (source := source_of(name))]
        for stage, names in named.items()
    }


@contextmanager
def running_snapshot(layout: Layout) -> Iterator[None]:
    """Inside the block, the user's code is that which the identities name, despite any edit."""
    named, code = Resolved.read(layout.settings).code, read_cached(_path(layout), Code)
    if not code or (code.root, code.digests()) != (layout.root, named):
        code = Code.take(layout.root, list(named))
    for source, files in code.digests().items():
        if files != named[source]:
            raise UserError(
                f"{source}, or a module that it imports, changed during the run, and "
                f"{_path(layout).relative_to(layout.root)} no longer has it as it was. Run "
                f"`fournee run {layout.name}`, with the code as it is or as it was."
            )
    with pinning(code.snapshots):
        yield


def _path(layout: Layout) -> Path:
    return layout.state / "code.json"
