"""Digests of values and files. They name stored folders, so how they are made cannot change."""

import hashlib
import json
from pathlib import Path


def text_digest(text: str | bytes, length: int = 64) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:length]


def digest_of(value: object, length: int = 16) -> str:
    """The digest of any JSON value, whatever the order of its keys."""
    return text_digest(json.dumps(value, sort_keys=True, default=str), length)


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return digest.hexdigest()
