"""The files of a source, on this machine, on the Hub or in a bucket. None is copied whole."""

import glob
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

from ...disk.digests import text_digest
from ...disk.files import expand_home
from ...errors import TransientError, UserError, did_you_mean
from ...images.markers import IMAGES_EDITION
from ...images.store import SUFFIXES
from ...network.hub import hub_errors
from ...settings.data import SHORTCUTS, DataSettings, Source

log = logging.getLogger(__name__)

_DATA = re.compile(r".+\.(jsonl?|ndjson|[ct]sv|parquet|arrow|xlsx|txt|md)(\.(gz|zstd?))?", re.I)
_METADATA_FILES = re.compile(r"(readme|licen[cs]e)(\..*)?|(dataset_\w+|state)\.json|~\$.*", re.I)
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX|(?i:thumbs\.db|desktop\.ini)$)")
_SPLIT_NAMES = {"train": "train", "test": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev"), "validation"
)


@dataclass(frozen=True)
class DataFile:
    name: str
    """The name in messages and saved rows: never an absolute path."""
    path: str
    filesystem: Any = None
    """An fsspec file system, or None for this machine's."""

    @contextmanager
    def open(self) -> Iterator[tuple[Any, int]]:
        """The file as stored, and its size."""
        if self.filesystem:
            with self.filesystem.open(self.path, "rb") as remote:
                yield remote, remote.size
            return
        try:
            local = Path(self.path).open("rb")  # noqa: SIM115
        except OSError as error:
            raise UserError(f"{self.path} cannot be read: {error.strerror}.") from error
        with local:
            yield local, Path(self.path).stat().st_size


def pinned(settings: DataSettings, pin_hub: Callable[[str, str | None], str]) -> DataSettings:
    """`settings` with each remote source's `revision` fixed: a commit, or a digest of ETags."""

    def revision(source: Source) -> dict[str, str | None]:
        if source.place == "hub":
            return {"revision": pin_hub(source.location, source.revision)}
        if source.place == "s3":
            if source.revision:
                raise UserError(f"data.revision is for Hub data sets, not {source.location}.")
            return {"revision": _etag_digest(_bucket_objects(source)[1])}
        list_files(source)
        return {}

    changes: dict[str, Any] = {} if settings.mix else revision(settings.sources()[0][1])
    if settings.mix:
        changes["mix"] = [part.model_copy(update=revision(part)) for part in settings.mix]
    for key in ("validation_source", "test_source"):
        if own := getattr(settings, key):
            changes[key] = own.model_copy(update=revision(own))
    return settings.model_copy(update=changes)


def list_files(source: Source) -> list[DataFile]:
    """The source's files in the order of their names, up to `limit.shards`."""
    if source.place != "hub" and source.subset:
        raise UserError(f"data.subset is for Hub data sets, and {source.location} is not one.")
    lister = {"local": _local_files, "hub": _hub_files, "s3": _bucket_files}[source.place]
    return lister(source)[: source.limit.shards]


def files_under(folder: Path, _inside: frozenset[Path] = frozenset()) -> list[Path]:
    """The files at any depth that are not hidden. Links are followed, unless they make a loop."""
    if (real := folder.resolve()) in _inside:
        return []
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from error
    deeper = (files_under(path, _inside | {real}) for path in paths if path.is_dir())
    return sorted(chain(filter(Path.is_file, paths), *deeper))


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_data(name: str) -> bool:
    """Whether a folder's file is read, by its name there. A README, for one, is not."""
    is_metadata = _METADATA_FILES.fullmatch(PurePosixPath(name).name) or _HIDDEN.search(name)
    return not is_metadata and _DATA.fullmatch(name) is not None


@contextmanager
def remote_errors(source: Source) -> Iterator[None]:
    """Explain a failure to reach `source`."""
    if source.place == "s3":
        with _bucket_errors(source.location):
            yield
    elif source.place == "hub":
        with hub_errors(f"The data set {source.location}"):
            yield
    else:
        yield


def _local_files(source: Source) -> list[DataFile]:
    if "://" in source.location:
        raise UserError("data.source: the only URLs read are s3:// ones. Download the file first.")
    if source.revision:
        raise UserError(f"data.revision is for Hub data sets, and {source.location} is local.")
    path = Path(expand_home(source.location))
    if path.is_dir():
        return _select_files(list(map(str, files_under(path))), str(path), source)
    if path.is_file():
        if source.split:
            raise UserError(f"data.split is set, but {path} is one file. Use data.keep_if.")
        return [DataFile(path.name, str(path))]
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (the pattern may be absolute)
    if found := [match for match in matches if Path(match).is_file()]:
        return _select_files(found, str(path), source)
    siblings = [str(file) for file in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = did_you_mean(str(path), [*siblings, *SHORTCUTS]) or " Check data.source."
    raise UserError(f"{source.location}: no such file or folder.{hint}")


def _select_files(
    paths: list[str], root: str, source: Source, filesystem: Any = None
) -> list[DataFile]:
    """The data files among `paths`, which a folder holds or a glob matches."""
    is_glob = not all(root == "." or path.startswith(f"{root}/") for path in paths)
    base = re.split(r"[*?[]", root)[0].rpartition("/")[0] if is_glob else root
    files = [DataFile(path.removeprefix(f"{base}/"), path, filesystem) for path in sorted(paths)]
    files = [file for file in files if not _HIDDEN.search(file.name)]
    if not is_glob:
        files = [file for file in files if not _METADATA_FILES.fullmatch(Path(file.name).name)]
        is_read = is_data if any(is_data(file.name) for file in files) else is_image
        if others := [f.name for f in files if not (is_data(f.name) or is_image(f.name))]:
            log.warning(
                "%s: %d files of other types are left out, such as %s. A glob would take them.",
                *(source.location, len(others), others[0]),
            )
        _refuse_images_beside_texts(files, source)
        files = [file for file in files if is_read(file.name)]
    if not files:
        raise UserError(
            f"{source.location} holds no JSON, CSV, TSV, Parquet, Arrow, xlsx, text or image file."
        )
    return files if is_glob and not source.split else _of_split(files, source)


def _refuse_images_beside_texts(files: list[DataFile], source: Source) -> None:
    """Plain text names no image, so the images would be left out unnoticed."""
    texts = [file.name for file in files if is_data(file.name)]
    images = sum(is_image(file.name) for file in files)
    are_plain = all(name.lower().endswith((".txt", ".md")) for name in texts)
    if texts and are_plain and images >= len(texts) and source.edition >= IMAGES_EDITION:
        raise UserError(
            f"{source.location} holds {images:,} images, and text such as {texts[0]}. For "
            "captions, list them in a CSV file with the columns image and caption. For the images "
            f"or the texts alone, use a glob such as {source.location.rstrip('/')}/**/*.jpg."
        )


def _of_split(files: list[DataFile], source: Source) -> list[DataFile]:
    """A folder that keeps its splits apart must not have its test rows trained on."""
    splits: dict[str | None, list[DataFile]] = {}
    for file in files:
        name = file.name.partition("/")[0] if is_image(file.name) else file.name
        words = re.split(r"[^a-z]+", name.lower())
        named = next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None)
        splits.setdefault(source.split if source.split in words else named, []).append(file)
    wanted = source.split or "train"
    if wanted not in splits and source.split:
        raise UserError(f"{source.location} has no file named after the split {wanted!r}.")
    if wanted not in splits:
        return files
    if not source.split:
        splits[wanted] = sorted(splits[wanted] + splits.get(None, []), key=lambda file: file.name)
        if others := splits.get("validation", []) + splits.get("test", []):
            log.warning(
                "%s: %d files named as held-out splits are left out, such as %s. A glob would "
                "take them, and data.validation_source or data.test_source would hold them out.",
                *(source.location, len(others), others[0].name),
            )
    return splits[wanted]


def _hub_files(source: Source) -> list[DataFile]:
    """`datasets` knows which files make a split. Reading them here gives errors their lines."""
    import datasets
    from huggingface_hub import HfFileSystem

    if "torch" in sys.modules and sys.modules["torch"] is None:
        del sys.modules["torch"]  # `leave_torch_unloaded` put it; datasets takes it for torch
    datasets.disable_progress_bars()
    name = source.location
    try:
        with remote_errors(source):
            builder = datasets.load_dataset_builder(
                name, subset_of(source), revision=source.revision
            )
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        reason = " ".join(str(error).split())[:400]
        raise UserError(f"The data set {name}: {reason} Check data.subset.") from error
    splits = {str(split): urls for split, urls in (builder.config.data_files or {}).items()}
    wanted = source.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if wanted not in splits:
        raise UserError(
            f"The data set {name} has no split {wanted!r}. Set data.split to one of: "
            f"{', '.join(splits)}."
        )
    hub = HfFileSystem()
    prefix = re.compile(r"hf://datasets/[^/]+/[^/]+/")
    files = [DataFile(prefix.sub("", url), url, hub) for url in sorted(splits[wanted])]
    return [file for file in files if not is_image(file.name)] or files  # its rows name the images


def subset_of(source: Source) -> str | None:
    return source.subset or (SHORTCUTS[source.source][1] if source.source in SHORTCUTS else None)


def _bucket_files(source: Source) -> list[DataFile]:
    bucket, objects = _bucket_objects(source)
    if source.revision and source.revision != _etag_digest(objects):
        raise TransientError(f"{source.location} changed during the run. Run the command again.")
    root = source.location.removeprefix("s3://").rstrip("/")
    if root in objects:
        return [DataFile(PurePosixPath(root).name, root, bucket)]
    return _select_files(list(objects), root, source, bucket)


def _bucket_objects(source: Source) -> tuple[Any, dict[str, Any]]:
    import fsspec

    url = source.location
    bucket = fsspec.filesystem("s3", skip_instance_cache=True)
    with _bucket_errors(url):
        found = (
            bucket.glob(url, detail=True) if glob.has_magic(url) else bucket.find(url, detail=True)
        )
    objects = {key: info for key, info in found.items() if info["type"] == "file" and info["size"]}
    if not objects:
        raise UserError(f"{url}: no such bucket or object. Check data.source.")
    return bucket, objects


def _etag_digest(objects: dict[str, Any]) -> str:
    tags = sorted(f"{key} {info['size']} {info.get('ETag')}" for key, info in objects.items())
    return text_digest("\n".join(tags), 40)


@contextmanager
def _bucket_errors(url: str) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, NoCredentialsError

    try:
        yield
    except (PermissionError, NoCredentialsError) as error:
        raise UserError(
            f"{url}: access is refused. Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from error
    except FileNotFoundError as error:
        raise UserError(f"{url}: no such bucket or object. Check data.source.") from error
    except (BotoCoreError, ConnectionError, TimeoutError) as error:
        raise TransientError(
            f"{url} cannot be reached. Check the network and AWS_ENDPOINT_URL, and run the same "
            "command again."
        ) from error
