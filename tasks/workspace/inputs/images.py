"""The image files that an experiment's rows and tests name, by their content."""

from contextlib import chdir, suppress
from pathlib import Path

from ....training.data.sources.locations import DataFile, is_image, list_files
from ....training.disk.cache_file import read_cached, write_cached
from ....training.disk.digests import digest_of
from ....training.errors import UserError
from ....training.settings.data import Source
from ....training.settings.experiment import Experiment
from .contents import Contents


def named_images(root: Path, settings: Experiment) -> dict[str, list[str]]:
    """By stage, relative to the workspace unless a row or a setting gives an absolute path."""
    contents = Contents(root)
    local = [source for _, source in settings.data.sources() if source.place == "local"]
    tests = [Source(source=settings.generate.file)] if settings.generate.file else []
    return {
        stage: list(
            dict.fromkeys(path for source in sources for path in _named_by(contents, root, source))
        )
        for stage, sources in (("download", local), ("generate", tests))
    }


def images_digest(root: Path, paths: list[str]) -> str:
    """In the rows' order. A missing file counts too, as it makes a bad row."""
    return digest_of(Contents(root).digests([root / path for path in paths]))


def _named_by(contents: Contents, root: Path, source: Source) -> list[str]:
    with chdir(root), suppress(UserError):  # the stage says why a file cannot be read
        return [
            path for file in list_files(source) for path in _named_in(contents, root, file, source)
        ]
    return []


def _named_in(contents: Contents, root: Path, file: DataFile, source: Source) -> list[str]:
    """A data file is searched once for each content that it has."""
    if is_image(file.name):
        return [file.path]
    content = contents.digests([root / file.path])
    key = digest_of([content, file.path, source.model_dump(exclude_defaults=True)])
    memory = root / ".fournee" / "named_images" / f"{key}.json"
    if (paths := read_cached(memory, list[str])) is None:
        from ....training.data.image_files import image_files

        paths = list(map(str, image_files(file, source)))
        with suppress(OSError):  # a workspace that may only be read can still be looked at
            write_cached(memory, list[str], paths)
    return paths
