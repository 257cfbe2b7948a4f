"""What a sweep varies, as it is typed: `train.lr=1e-5..1e-3` or `train.batch_size=8,16,32`."""

import re

from ..disk.stored import Record
from ..errors import UserError

_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\s*\.\.\s*({_NUMBER})")
_LOG_RATIO = 10  # a range this wide is about orders of magnitude


class Dimension(Record):
    """One setting. Its values stay text, so that the setting's own type reads them."""

    key: str
    values: tuple[str, ...]  # the choices, or the two ends of a range
    is_range: bool = False

    @classmethod
    def parse(cls, text: str) -> "Dimension":
        key, _, written = (part.strip() for part in text.partition("="))
        if ends := _RANGE.fullmatch(written):
            if not float(ends[1]) < float(ends[2]) < float("inf"):
                raise UserError(f"--vary {text}: write the lower end of the range first.")
            return cls(key=key, values=ends.groups(), is_range=True)
        choices = tuple(dict.fromkeys(_split(written)))
        if not key or len(choices) < 2 or not all(choices):
            raise UserError(
                f"--vary {text}: write two or more choices, as in train.batch_size=8,16,32, or a "
                "range, as in train.lr=1e-5..1e-3."
            )
        return cls(key=key, values=choices)

    @property
    def is_logarithmic(self) -> bool:
        low, high = map(float, self.values)
        return low > 0 and high / low >= _LOG_RATIO * (1 - 1e-9)


def _split(written: str) -> list[str]:
    """At the commas that stand outside brackets and quotes."""
    choices, depth = [""], 0
    for piece in re.findall(r"""(?<![^\s,\[{])(?:"[^"]*"|'[^']*')|.""", written, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth <= 0:
            choices.append("")
        else:
            choices[-1] += piece
    return [choice.strip() for choice in choices]
