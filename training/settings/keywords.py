"""Settings that are given as keywords in Python, and not in params.yaml."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from ..errors import UserError, did_you_mean
from .section import Section

_S = TypeVar("_S", bound=Section)


def section_of(kind: type[_S], values: Mapping[str, Any] | None) -> _S:
    try:
        return kind.model_validate(values or {})
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            hint = did_you_mean(key, kind.model_fields)
            raise UserError(f"{key} is not a setting.{hint}") from None
        cause = first["msg"].removeprefix("Value error, ")
        raise UserError(f"{key}: {cause}." if key else f"{cause}.") from None
