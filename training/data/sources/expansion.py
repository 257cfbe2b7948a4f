"""How much larger than its file the data may be. Real data stays far below these limits."""

from typing import NamedTuple

from ...errors import UserError


class Expansion(NamedTuple):
    times: int
    grace: int
    """Bytes that any file may give, however small."""
    remedy: str

    def most(self, stored: int) -> int:
        return self.grace + self.times * stored

    def check(self, name: str, stored: int, expanded: int) -> None:
        if expanded > self.most(stored):
            raise UserError(
                f"{name} expands to more than {self.times:,} times its size, the limit for its "
                f"format. If it really holds that much, {self.remedy}."
            )


PACKED = Expansion(200, 8 << 20, "unpack it first")
WORKBOOK = Expansion(100, 8 << 20, "save it as CSV")
COLUMNAR = Expansion(1000, 64 << 20, "save it as JSONL")  # it stores a repeated value once
