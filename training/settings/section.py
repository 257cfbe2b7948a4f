"""How a setting is declared: once, with its type, default, meaning and the stages it changes."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from .editions import EDITION


def setting(
    default: Any, meaning: str, *, affects: tuple[str, ...] | None = None, **limits: Any
) -> Any:
    """Declare a setting. `affects` replaces its section's stages; `()` never makes one stale."""
    extra: dict[str, Any] | None = None if affects is None else {"affects": list(affects)}
    return Field(default, description=meaning, json_schema_extra=extra, **limits)


class Section(BaseModel):
    """A group of settings. Unknown keys are errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    affects: ClassVar[tuple[str, ...]] = ()
    """The stages whose result these settings can change, other than through their input files."""

    _edition: int = EDITION

    @property
    def edition(self) -> int:
        """The edition that the run began under: see editions.py."""
        return self._edition

    def under(self, edition: int) -> Self:
        """These settings, for a run that began under `edition`."""
        copy = self.model_copy()
        copy._edition = edition
        return copy

    @classmethod
    def stages_of(cls, key: str) -> tuple[str, ...]:
        extra: Any = cls.model_fields[key].json_schema_extra or {}
        return tuple(extra.get("affects", cls.affects))

    def identity(self, stage: str) -> dict[str, Any]:
        """The settings that can change the result of `stage`.

        Values at their default are left out, so that a setting added by a later release makes no
        finished stage stale. To change a default, see editions.py.
        """
        chosen = self.model_dump(mode="json", exclude_defaults=True)
        return {key: value for key, value in chosen.items() if stage in self.stages_of(key)}
