"""The baseline that finds out a model which ignores its images: it answers on blank ones.

Without any image a prompt would be unlike those of training, and even such a model might fail.
"""

import io
from dataclasses import replace

from ...images.markers import MARKER, keys_in, marker
from ...images.store import scratch_images, store_of
from .examples import EvalExample


def with_blank_images(examples: list[EvalExample]) -> list[EvalExample]:
    """Empty if none has an image. One blank serves all, and has the size of the smallest."""
    from PIL import Image

    keys = [key for example in examples for key in keys_in(example.turns)]
    if not keys:
        return []
    size = min((store_of(key).size(key) for key in keys), key=lambda size: size[0] * size[1])
    Image.new("RGB", size, "gray").save(content := io.BytesIO(), "PNG")
    blank = marker(scratch_images().add(content.getvalue()))
    return [
        replace(one, turns=[t | {"content": MARKER.sub(blank, t["content"])} for t in one.turns])
        for one in examples
    ]
