"""Reads the images that one file's rows name or hold, into an image store."""

import base64
import glob
import posixpath
import re
from functools import lru_cache
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

from ...disk.files import expand_home
from ...images.store import MAX_BYTES, BadImage, ImageStore, scratch_images
from ...settings.data import Source
from .locations import DataFile
from .records import RowError

_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://", re.I)
_TIMEOUT_SECONDS = 30


class ImageReader:
    """Paths start at the folder of `file`. By default, images last as long as the process."""

    def __init__(self, file: DataFile, source: Source, store: ImageStore | None = None) -> None:
        self._file, self._source, self._store = file, source, store
        self._named = lru_cache(maxsize=4096)(self._add_named)

    @classmethod
    def beside(cls, path: str) -> "ImageReader":
        """For images that the local file at `path` names."""
        return cls(DataFile(Path(path).name, path), Source(source=path))

    def __call__(self, given: Any) -> str:
        """The image's key."""
        content, name = _content_and_name(given)
        try:
            if content is None and name.startswith("data:"):
                content, name = _decoded(name), ""
            return self._named(name) if content is None else self._add(content)
        except BadImage as error:
            shown = name.partition("?")[0] if _URL.match(name) else name  # a query may be a secret
            raise RowError(f"the image {f'{shown[-200:]!r} ' * bool(name)}{error}") from None

    def local_path(self, given: Any) -> Path | None:
        """The file of this machine that `given` names, if it names one."""
        content, name = _content_and_name(given)
        if content is not None or name.startswith("data:") or _URL.match(name):
            return None
        return None if self._file.filesystem else self._path(name)

    def _add(self, content: bytes) -> str:
        return (scratch_images() if self._store is None else self._store).add(content)

    def _add_named(self, name: str) -> str:
        if _URL.match(name):
            return self._add(self._fetch(name))
        try:
            if self._file.filesystem:
                with self._file.filesystem.open(self._remote_path(name), "rb") as remote:
                    return self._add(remote.read(MAX_BYTES + 1))
            if not (path := self._path(name)).is_file():
                raise FileNotFoundError
            with path.open("rb") as local:
                return self._add(local.read(MAX_BYTES + 1))
        except FileNotFoundError:
            raise BadImage(
                f"does not exist (paths start at the folder of {self._file.name}, and "
                "data.ignore_columns leaves a column out)"
            ) from None
        except PermissionError:
            raise BadImage("cannot be read: access is refused") from None

    def _path(self, name: str) -> Path:
        name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
        if len(name) > 4096 or "\0" in name or any(len(p) > 255 for p in name.split("/")):
            raise RowError("an image that is not a path, a URL or a data URL")
        # Windows writes backslashes, and macOS stores an accent apart from its letter.
        portable, folder = name.replace("\\", "/"), Path(self._file.path).parent
        spellings = (name, portable, normalize("NFC", portable), normalize("NFD", portable))
        paths = [folder / expand_home(spelling) for spelling in dict.fromkeys(spellings)]
        return next(filter(Path.exists, paths), folder / expand_home(portable))

    def _remote_path(self, name: str) -> str:
        """Only what the source's revision covers: its repository, or its folder in a bucket."""
        file, location = self._file, self._source.location
        root = file.path.removesuffix(file.name)
        inner = posixpath.normpath(posixpath.join(posixpath.dirname(file.name), name))
        if name.startswith(("file:", "~")) or inner.startswith(("/", "..")):
            raise BadImage(f"is outside {location}, whose rows may name only its own files")
        is_folder = not (glob.has_magic(location) or location == f"s3://{file.path}")
        if self._source.place == "s3" and not is_folder and inner != file.name:
            raise BadImage("is not part of data.source. Name the folder that holds rows and images")
        return root + inner

    def _fetch(self, url: str) -> bytes:
        import httpx

        if not self._source.fetch_images:
            raise BadImage(
                "is a URL, which is fetched only with data.fetch_images: true "
                "(data.ignore_columns leaves a column out)"
            )
        content = bytearray()
        try:
            with httpx.stream("GET", url, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as reply:
                if not reply.is_success:
                    raise BadImage(f"cannot be fetched (status {reply.status_code})")
                for block in reply.iter_bytes():
                    content += block
                    if len(content) > MAX_BYTES:
                        break
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise BadImage(f"cannot be fetched ({type(error).__name__})") from None
        return bytes(content)


def _content_and_name(given: Any) -> tuple[bytes | None, str]:
    """Hub data sets hold an object with `bytes` and `path`."""
    if isinstance(given, bytes):
        return given, ""
    if isinstance(given, dict) and isinstance(given.get("bytes"), bytes):
        return given["bytes"], str(given.get("path") or "")
    name = (given.get("path") or given.get("url")) if isinstance(given, dict) else given
    if not isinstance(name, str):
        raise RowError("an image that is not a path, a URL or bytes")
    return None, name.strip()


def _decoded(data_url: str) -> bytes:
    try:
        return base64.b64decode(data_url.partition(";base64,")[2])
    except ValueError:
        return b""
