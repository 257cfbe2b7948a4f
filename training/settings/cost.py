"""What the machines cost, and how much may be spent."""

from typing import Self

from pydantic import model_validator

from .section import Section, setting


class CostSettings(Section):
    """A change here gives a new forecast, and never retrains."""

    affects = ("dry_run",)

    per_hour: float = setting(0.0, "Dollars an hour, for all of the run's machines together.", ge=0)
    cap: float | None = setting(
        None, "Refuse a run forecast to cost more than this, and stop one that reaches it.", gt=0
    )

    @model_validator(mode="after")
    def _cap_has_a_price(self) -> Self:
        if self.cap and not self.per_hour:
            raise ValueError("cap needs a price: set cost.per_hour")
        return self

    def dollars(self, seconds: float) -> float:
        return self.per_hour * seconds / 3600
