"""The local files that a stage reads, held to the content that its identity was made from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ....training.data.sources.locations import is_data
from ....training.disk.files import expand_home
from ....training.errors import TransientError, UserError
from ..layout import Layout
from ..resolved import ParentExport, Resolved
from ..table import STAGES
from .contents import Contents, Counts, every_file

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_FOR_PEOPLE = (".md", ".txt", ".rst", ".pdf", ".html", ".png", ".jpg", ".svg", ".ipynb", ".log", "")
TOKENIZING = ("tokenizer", "tokenize")


def is_not_weights(name: str) -> bool:
    return PurePosixPath(name).suffix not in _WEIGHTS


def files_read(root: Path, stage: str, named: str) -> Counts:
    """Which of the files under `named` can change the result of `stage`. A README cannot."""
    folder = root / expand_home(named)
    if not folder.is_dir():
        return every_file
    if stage == "download":
        return is_data
    if stage in TOKENIZING:
        return lambda name: _is_of_model(name) and is_not_weights(name)
    return _is_of_model if any(folder.glob("*config.json")) else _is_not_compiled


def _is_of_model(name: str) -> bool:
    path = PurePosixPath(name.lower())
    is_vocabulary = any(word in path.stem for word in ("vocab", "merges", "token"))
    return _is_not_compiled(name) and (is_vocabulary or path.suffix not in _FOR_PEOPLE)


def _is_not_compiled(name: str) -> bool:
    return not name.endswith(".pyc")


@contextmanager
def unchanged_inputs(
    layout: Layout, stage: str, undo: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """Refuse work on other bytes than the identity names: its result would be cached under it.

    `undo` is called if a file was written to inside the block, however the block ends.
    """
    contents, inputs = Contents(layout.root), _inputs(layout, stage)

    def stamps() -> dict[str, object]:
        found: dict[str, object] = {}
        for named, counts, _ in inputs:
            try:
                found[named] = [_stamp(path) for path in contents.files(named, counts).values()]
            except (UserError, FileNotFoundError):
                found[named] = None
        return found

    def refuse_changed() -> None:
        for named, counts, digest in inputs:
            if contents.digest(named, counts) != digest:
                raise UserError(
                    f"{named} changed during the run, so the {stage} stage has no result. Run the "
                    "same command again, with the file as it is or as it was."
                )

    before = stamps()
    refuse_changed()
    try:
        yield
    finally:
        if touched := [named for named, stamp in stamps().items() if stamp != before[named]]:
            undo()
    if touched:
        refuse_changed()
        raise TransientError(f"{touched[0]} was written to while the {stage} stage read it.")


def _inputs(layout: Layout, stage: str) -> list[tuple[str, Counts, str]]:
    resolved, stages = Resolved.read(layout.settings), (stage, *STAGES[stage].rereads)
    inputs = [
        (named, files_read(layout.root, of, named), digest)
        for of in stages
        for named, digest in resolved.inputs.get(of, {}).items()
    ]
    if resolved.parent and {"tokenize", "train"} & set(stages) and layout.origin.exists():
        content = ParentExport.read(layout.origin).content
        export = str(Layout(Path(), resolved.parent).model)
        inputs += [(export, every_file, content)] if content else []
    return inputs


def _stamp(path: Path) -> tuple[object, ...]:
    status = path.stat()
    changed = status.st_ctime_ns if status.st_nlink == 1 else None  # a new link changes it too
    return path, status.st_ino, status.st_size, status.st_mtime_ns, changed
