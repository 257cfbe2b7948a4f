"""A prompt's images, small and inside the page. They are encoded anew, and so lose their EXIF."""

import base64
import io
from functools import lru_cache

from markupsafe import Markup

from ..images.markers import MARKER
from ..images.store import find_store, load_image
from .secrets import without_secrets

_SIDE = 160


def with_thumbnails(prompt: str) -> Markup:
    pieces = MARKER.split(prompt)
    return Markup().join(
        _thumbnail(piece) if number % 2 else without_secrets(piece)
        for number, piece in enumerate(pieces)
    )


@lru_cache(maxsize=256)
def _thumbnail(key: str) -> str:
    if find_store(key) is None:
        return f"[image {key}]"
    image = load_image(key)
    image.thumbnail((_SIDE, _SIDE))
    image.save(content := io.BytesIO(), "JPEG", quality=80)
    encoded = base64.b64encode(content.getvalue()).decode()
    return Markup('<img alt="image {}" src="data:image/jpeg;base64,{}">').format(key, encoded)
