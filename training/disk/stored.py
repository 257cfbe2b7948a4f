"""Frozen records, and the versioned JSON files that hold them."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from ..errors import UserError
from .files import write_atomically


class Record(BaseModel):
    """Data that crosses a boundary. NaN is written as a string, which keeps the JSON valid."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)


class StoredRecord(Record):
    """A record with a file of its own. Raise `format` when old readers would misread it."""

    format: int = 1

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(path.read_bytes(), str(path))

    @classmethod
    def parse(cls, content: bytes, where: str) -> Self:
        """The record in today's format, whichever it was stored in."""
        fields = json.loads(content)
        known = cls.model_fields["format"].default
        found = fields.get("format", known) if isinstance(fields, dict) else known
        if isinstance(found, int):
            if found > known:
                raise UserError(
                    f"{where} has format {found}, and this version of Fournée reads up to {known}. "
                    "Upgrade Fournée."
                )
            for older in range(max(found, 1), known):
                fields = cls.upgrade(fields, older) | {"format": older + 1}
        return cls.model_validate(fields)

    @classmethod
    def upgrade(cls, fields: dict[str, Any], format: int) -> dict[str, Any]:
        """Turn the fields of `format` into those of the next format. The file stays as it is."""
        return fields
