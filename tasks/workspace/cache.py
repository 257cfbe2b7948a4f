"""DVC's cache, as files: a stage's own process reads it too, and importing DVC takes a second."""

import configparser
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from .lockfile import Entry, parse


class Cache:
    def __init__(self, root: Path) -> None:
        config = configparser.ConfigParser(interpolation=None, strict=False)
        with suppress(configparser.Error, UnicodeError):  # for DVC to report
            config.read([root / ".dvc/config", root / ".dvc/config.local"])
        named = config.get("cache", "dir", fallback="cache").strip("\"'")
        self._folder = root / ".dvc" / Path(named).expanduser()

    def file(self, digest: str) -> Path:
        return self._folder / "files" / "md5" / digest[:2] / digest[2:]

    def contents(self, output: Path, digest: str) -> dict[Path, str] | None:
        """The digest of each file of an output. None for a folder whose listing is not here."""
        if not digest.endswith(".dir"):
            return {output: digest}
        try:
            listing = json.loads(self.file(digest).read_bytes())
            return {output / entry["relpath"]: entry["md5"] for entry in listing}
        except (FileNotFoundError, ValueError):
            return None

    def results_of(self, name: str) -> Iterator[Entry]:
        """Every result of the experiment that DVC could restore."""
        for path in self._folder.glob("runs/*/*/*"):
            with suppress(OSError, yaml.YAMLError, AttributeError, KeyError, TypeError):
                if f"/{name}/".encode() in (content := path.read_bytes()):
                    yield Entry.of(parse(content))
