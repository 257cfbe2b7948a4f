"""Image stores: the files' own bytes, each once, concatenated in one file with an index.

Keys are digests, so any store that has a key has the same image. The functions at the end look in
every store that this process has opened.
"""

import atexit
import io
import os
import shutil
import tempfile
import warnings
import weakref
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..disk.digests import text_digest
from ..errors import UserError
from .markers import KEY_DIGITS

if TYPE_CHECKING:
    from PIL.Image import Image

FILES = ("images.v1.bin", "images.v1.index")
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".heic", ".heif", ".avif"),  # not decoded: each is a bad row, so that none goes unnoticed
)
MAX_BYTES, MAX_PIXELS = 50_000_000, 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some others run external programs
_ENTRY = np.dtype(
    [("key", "<u8"), ("offset", "<u8"), ("size", "<u4"), ("width", "<u4"), ("height", "<u4")]
)
_OPEN: dict[Path, "ImageStore"] = {}
_features_folder: Path | None = None


class BadImage(ValueError):
    """Its message follows the image's name, as in `a.png is damaged`."""


class ImageStore:
    """Only the index is held in memory. A store that nothing was added to has no files."""

    def __init__(self, folder: Path) -> None:
        self._data, self._index = (folder.absolute() / name for name in FILES)
        self._entries: dict[int, tuple[int, ...]] = {}
        self._descriptor = -1
        if self._index.exists():
            entries = np.fromfile(self._index, _ENTRY).tolist()
            self._entries = {key: tuple(rest) for key, *rest in entries}
            self._register()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: str) -> bool:
        return int(key, 16) in self._entries

    def add(self, content: bytes) -> str:
        """Returns its key. Raises BadImage unless it can be decoded."""
        if (key := text_digest(content, KEY_DIGITS)) in self:
            return key
        width, height = decode(content).size
        with self._data.open("ab") as data, self._index.open("ab") as index:
            entry = data.tell(), len(content), width, height
            data.write(content)
            index.write(np.array([(int(key, 16), *entry)], _ENTRY).tobytes())
        self._entries[int(key, 16)] = entry
        if len(self) == 1:
            self._register()
        return key

    def read(self, key: str) -> bytes:
        offset, size, *_ = self._entries[int(key, 16)]
        return os.pread(self._descriptor, size, offset)

    def size(self, key: str) -> tuple[int, int]:
        """Width and height, after rotation."""
        *_, width, height = self._entries[int(key, 16)]
        return width, height

    def _register(self) -> None:
        """The file stays open, since a stage may move its folder meanwhile."""
        self._descriptor = os.open(self._data, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        _OPEN[self._index] = self

    def is_current(self) -> bool:
        status = self._index.stat()
        is_same = os.path.samestat(os.fstat(self._descriptor), self._data.stat())
        return is_same and status.st_size == len(self) * _ENTRY.itemsize


def decode(content: bytes) -> "Image":
    """In RGB, with the photo's own rotation applied, and white where it is transparent."""
    from PIL import Image, ImageOps

    too_large = f"has more than {MAX_PIXELS:,} pixels, the limit for one image. Scale it down"
    if len(content) > MAX_BYTES:
        raise BadImage(f"has more than {MAX_BYTES:,} bytes, the limit for one image")
    try:
        with warnings.catch_warnings(action="ignore"):  # about sizes that are refused here
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # `convert` would clip it to white
            image = image.point(lambda value: value / 257)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except Image.DecompressionBombError:
        raise BadImage(too_large) from None
    except Image.UnidentifiedImageError:
        raise BadImage(f"is damaged, or is none of {', '.join(_FORMATS)}. Convert it") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadImage(f"is damaged ({error})") from None


def open_images(folder: Path) -> None:
    """Make the images in `folder`, if it has any, known to this process."""
    index = folder.absolute() / FILES[1]
    if index.exists() and not (index in _OPEN and _OPEN[index].is_current()):
        ImageStore(folder)


@cache
def scratch_images() -> ImageStore:
    """For images that only this process needs: those of a preview, a chat or new rows."""
    return ImageStore(_scratch())


def keep_features_in(folder: Path) -> None:
    """Where a frozen tower's features are cached. By default they last as long as the process."""
    global _features_folder
    _features_folder = folder.absolute()


def features_folder() -> Path:
    return _features_folder or _scratch() / "features"


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="fournee-images-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def find_store(key: str) -> ImageStore | None:
    return next((store for store in reversed([*_OPEN.values()]) if key in store), None)


def store_of(key: str) -> ImageStore:
    if (store := find_store(key)) is None:
        raise UserError(f"The image {key} is not among the prepared data. Run `fournee run` again.")
    return store


def load_image(key: str) -> "Image":
    return decode(store_of(key).read(key))
