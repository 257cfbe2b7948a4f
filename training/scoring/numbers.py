"""Parse numbers as they are written in any language."""

import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import regex

_SIGNS = str.maketrans("−–－﹣．／％٪٫٬\u00a0\u202f\u2009’", "----./%%.,   '")
_VULGAR = "¼½¾⅐⅑⅒⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
_SCALES = {
    word: 10**power
    for power, words in {
        1: "十 십",
        2: "百 백",
        3: "千 천 thousand",
        4: "万 萬 만",
        6: "million",
        8: "亿 億 억",
        9: "billion",
    }.items()
    for word in words.split()
}
_SCALE = "|".join(rf"\ {word}\b" if word.isascii() else word for word in _SCALES)
_COUNT = r"\d{1,12}(?:,\d{3}){0,3}(?:\.\d{1,12})?"
_POWER = r"(?P<power>[-+]?\d{1,3})(?!\d)"
_NUMBER = regex.compile(
    rf"""
    (?P<minus>
        (?<![\p{{LC}}\d)])-  # not 7-10 or COVID-19
      | [负負] | (?i:minus|negative|moins|menos|минус)[ ]
    )?
    \p{{Sc}}?
    (?:
        (?:(?P<whole>\d{{1,50}})\ ?)?(?P<vulgar>[{_VULGAR}])
      | (?:(?P<whole>\d{{1,3}})\ )?(?P<over>\d{{1,50}})[/⁄](?P<under>[1-9]\d{{0,50}})(?![.,]?\d)
      | (?P<scaled>
            {_COUNT}(?:{_SCALE}){{1,2}}(?:\ ?{_COUNT}(?:{_SCALE}){{1,2}}){{0,8}}
            (?:(?:(?<=\p{{Hangul}})\ )?(?:\d,\d{{3}}|\d{{1,4}}))?
        )
      | (?:
            (?P<whole>
                [1-9]\d{{0,2}}(?P<group>[,.'\ ])\d{{3}}(?:(?P=group)\d{{3}}){{0,20}}
              | [1-9]\d?(?:,\d\d){{1,9}}(?P<group>,)\d{{3}}  # India's 12,34,567
            )(?!\d)(?:(?!(?P=group))[.,](?P<decimals>\d{{1,50}}))?
          | (?P<whole>\d{{1,200}})(?:[.,](?P<decimals>\d{{1,50}}))?
          | (?<![\p{{LC}}\d.)])\.(?P<decimals>\d{{1,50}})
        )
        (?:
            (?:[eE]|\ ?(?:[×x*·⋅]|\\times|\\cdot)\ ?10\^)
            (?:{_POWER}|\{{{_POWER}\}}|\({_POWER}\))
        )?
    )
    (?P<percent>\ ?%)?
    """,
    regex.VERBOSE,
)
# As in CO2 or m^2. The letters of a currency or of a LaTeX command make no word.
_WITHIN_A_WORD = regex.compile(
    r"(?<=\p{L}[_^][{(]?)"
    r"|(?=\d)(?<=\p{LC})(?<!\\[a-z]+|\b(?:Rs|Rp|RM|R|USD|EUR|GBP|CHF|INR|JPY|CNY|RMB))"
)
_DECIMAL_COMMA = (
    "af az be bg bs ca cs da de el es et eu fi fr gl hr hu hy id is it ka kk lt lv mk nb nl nn no "
    "pl pt ro ru sk sl sq sr sv tr uk vi"
)


class Number(NamedTuple):
    value: Fraction
    other: Fraction | None = None
    """What it may mean as well: 0.25 for 25%, or 1280 for 1.280 in German."""

    def equals(self, number: "Number") -> bool:
        if self.value == number.value or None not in (self.other, number.other):
            return self.value == number.value
        return self.other == number.value or number.other == self.value


def plain_digits(text: str) -> str:
    """Convert the digits and signs of any script to ASCII. Offsets are preserved."""
    if text.isascii():
        return text
    return regex.sub(r"\d", lambda d: str(unicodedata.decimal(d[0], 0)), text.translate(_SIGNS))


def last_number(text: str) -> tuple[Number, int, int] | None:
    """The number, where it starts and where it ends."""
    text = plain_digits(text)
    found = [
        each for each in _NUMBER.finditer(text) if not _WITHIN_A_WORD.match(text, each.start())
    ]
    return (_number(found[-1], text), *found[-1].span()) if found else None


def whole_number(text: str) -> Number | None:
    """Parse `text` if all of it is one number."""
    found = _NUMBER.fullmatch(plain_digits(text).strip())
    return _number(found, "") if found else None


def _number(match: regex.Match[str], text: str) -> Number:
    sign, (value, *others) = -1 if match["minus"] else 1, _readings(match, text)
    others = [value / 100] if match["percent"] else others
    return Number(sign * value, sign * others[0] if others else None)


def _readings(match: regex.Match[str], text: str) -> Iterator[Fraction]:
    whole = int(regex.sub(r"\D", "", match["whole"] or "0"))
    if match["vulgar"]:
        yield whole + Fraction(unicodedata.numeric(match["vulgar"])).limit_denominator(10)
    elif match["over"]:
        yield whole + Fraction(int(match["over"]), int(match["under"]))
    elif match["scaled"]:
        parts = regex.findall(rf"({_COUNT})?({_SCALE})?", match["scaled"].replace(",", ""))
        parts = [(Fraction(count or 0), _SCALES.get(word.strip(), 1)) for count, word in parts]
        yield _scaled(parts)
        counts = [count for count, _ in parts if count]
        if len(counts) == 1 and not match["scaled"].isascii():
            yield counts[0]  # the scale may belong to a unit, as in 千克, the kilogram
    else:
        scale = Fraction(10) ** int(match["power"] or 0)
        value = Fraction(f"{whole}.{match['decimals'] or 0}") * scale
        if (
            match["decimals"]
            or not regex.fullmatch(r"\d+[.,]\d{3}", match["whole"])
            or not match["group"]
        ):
            yield value
            return
        english, other = (value, value / 1000) if match["group"] == "," else (value / 1000, value)
        yield english
        if (
            regex.search(r"\p{L}{2}", text)
            and _languages().classify(text)[0] in _DECIMAL_COMMA.split()
        ):
            yield other


def _scaled(parts: list[tuple[Fraction, int]]) -> Fraction:
    """A scale multiplies the smaller ones before it too: 3千5百万 is 3,500 times 10,000."""
    terms: list[tuple[Fraction, int]] = []
    for count, scale in parts:
        while terms and terms[-1][1] < scale:
            count += terms.pop()[0]
        if count:
            terms.append((count * scale, scale))
    return Fraction(sum(value for value, _ in terms))


@cache
def _languages() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)
