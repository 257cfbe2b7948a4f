"""Extract the final result of a worked answer, and compare two results."""

import logging
import threading
from functools import lru_cache
from typing import Any, NamedTuple

import regex

from .numbers import Number, last_number, plain_digits, whole_number
from .parsing import STATES_THE_ANSWER

_BRACES = r"(?P<braces>\{(?:[^{}\\]++|\\.|(?&braces))*+\})"
_BOXED = regex.compile(rf"\\(?:boxed|fbox)\s*(?:{_BRACES}|\s(?P<bare>[^\s${{]+))", regex.DOTALL)
_MARKED = regex.compile(r"(?<!#)####[ \t]*(.+)")  # GSM8K's mark, unless it is a Markdown heading
_STATED = regex.compile(  # to the sentence's end, but `1. Add` opens a list
    rf"{STATES_THE_ANSWER}[\s*:：]*+(?!1\. )(?P<stated>.+?)(?=[.!](?:\s|$)|[。\n]|$)"
)
_TRAILING_QUALIFIER = regex.compile(
    r" (?:in|for|after|over|per) \d+ \p{L}+$"
)  # 72 clips in 2 months
_BRACKETED = r"\((?=[^)]{1,60}\))(?&bare)\)"  # bounded, as a model may open thousands
_FACTOR = (
    rf"(?:\ ?\\(?:[dt]?frac|sqrt(?:\[\d\])?|pi)(?![a-z]){_BRACES}{{0,2}}"
    rf"|\d+(?:[.,]\d+)*|{_BRACKETED})(?:\^(?:-?\d+(?:\.\d+)?|(?&braces)|{_BRACKETED}))?"
)
_FORMULA = regex.compile(
    r"\$\$(?P<math>[^$]+)\$\$|\\\((?P<math>.+?)\\\)|\\\[(?P<math>.+?)\\\]"
    r"|(?<!\\)\$(?P<math>[^$\s](?:[^$\n]*[^$\s])?)\$(?!\d)"
    rf"|(?P<math>(?P<bare>-?(?P<factor>{_FACTOR})++(?:\ ?[-+*/×·]\ ?(?&factor)++)*+))",
    regex.DOTALL,
)
_TIME_OR_RATIO = regex.compile(r"(?r)\d+(?::\d+)+")  # matched backwards, from its end
_ROOT = regex.compile(r"([√∛]) ?(?:(?P<of>\d+(?:\.\d+)?|[a-zπ])|\((?P<of>[^()]+)\))")
_PI = regex.compile(r"(?<!\p{Greek})π(?!\.?\p{Greek})(?=(?P<joined>[a-zA-Z])?)")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
# Words that name the result, with the working that follows them. Alternatives are kept whole.
_LABEL = regex.compile(
    r"\A(?!.*\bor\b)"
    r"(?:[^=]*\\(?:text|mathrm|mbox)[^=]*(?==).*(?:=|\\approx)|\\text\w*\{[^{}]*: *\})",
    regex.DOTALL,
)
_COMMAND = regex.compile(rf"\\(?:text|textbf|mathrm|mbox|begin|end)\s*{_BRACES}|\\[a-zA-Z]+")
_PROSE = regex.compile(r"[a-zA-Z]{3}|[a-zA-Z]{2} [a-zA-Z\d]|\d [a-zA-Z]+\b|[^\P{L}a-zA-Zπ]|[:\n]")
_LAYOUT = regex.compile(r"\\[!,;$]|\{(?=,\})|(?<=\{,)\}|\\(?=[% ])")
_BASE = regex.compile(r"\d_\{?(\d+)\}?$")
_TIMEOUT_SECONDS = 5  # for math-verify, as an answer may hold 9^{9^{9^9}}


class MathResult(NamedTuple):
    latex: str
    number: Number | None = None


@lru_cache(maxsize=4096)
def final_result(text: str) -> MathResult | None:
    """What is in the last box, after `####` or after `Answer:`, or else the last one of all."""
    text = _in_latex(text).strip()
    if boxes := list(_BOXED.finditer(text)):
        return _result(boxes[-1]["bare"] or boxes[-1]["braces"][1:-1])
    for marked in reversed(_MARKED.findall(text)):
        if _is_formula(marked) and regex.search(r"[\d\\]", marked):
            return _result(marked)
    # Bare arithmetic is not evaluated, or repeating the question would earn full marks.
    if _is_formula(text) and "=" not in text and regex.search(r"\\|\d[a-z^]|^[(\[].*\d", text):
        return _result(text)
    return _stated_result(text) or _last_result(text)[0]


def expected_result(text: str) -> MathResult | None:
    """A row may hold its result alone, such as `y = 2x + 3` or `p - q`."""
    is_worked = regex.search(r"\\boxed|\\fbox|####|\d\s*=", text)
    is_alone = _is_formula(text) and not is_worked and regex.search(r"[\d\\]|[a-z] ?[-+/^=]", text)
    return _result(_in_latex(text)) if is_alone else final_result(text)


def same_result(expected: MathResult, given: MathResult) -> bool:
    if expected.number and given.number:
        if expected.number.equals(given.number):
            return True
        if not regex.search(r"[\\,]", expected.latex + given.latex):
            return False
    bases = [_BASE.search(result.latex) for result in (expected, given)]
    if len({base[1] for base in bases if base}) > 1:  # math-verify drops the 8 of 52_8
        return False
    return expected.latex == given.latex or _verified(expected.latex, given.latex)


def _in_latex(text: str) -> str:
    """Convert Unicode mathematics, as in 2π, √2 and 10⁸, to LaTeX."""
    text = _ROOT.sub(
        lambda root: rf"\sqrt{'[3]' * (root[1] == '∛')}{{{root['of']}}}", plain_digits(text)
    )
    text = regex.sub(
        r"(?<=[\d)π])[⁻⁺]?[⁰¹²³⁴-⁹]+",
        lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}",
        text,
    )
    return _PI.sub(lambda pi: r"\pi " if pi["joined"] else r"\pi", text)


def _stated_result(text: str) -> MathResult | None:
    """The result after `Answer:`, if it stands alone or with a unit. More text is reasoning."""
    if not (statements := list(_STATED.finditer(text))):
        return None
    opens, closes = statements[-1].span("stated")
    text = _TRAILING_QUALIFIER.sub("", text[:closes])  # what comes before it shows the language
    result, start, end = _last_result(text)
    is_first = end > opens and not regex.search(r"\w", text[opens:start])
    is_alone = is_first and len(text[end:].split()) <= 3
    return result if is_alone else None


def _last_result(text: str) -> tuple[MathResult | None, int, int]:
    """The last number or formula, where it starts and where it ends."""
    number, start, end = last_number(text) or (None, 0, 0)
    formulas = [
        found
        for found in _FORMULA.finditer(text)
        if regex.search(r"[\\^]" if found["bare"] else r"[\d\\]", found["math"])
        and (found.end() > end or (found.end() == end and found.start() < start))
    ]
    if formulas and _is_formula(formulas[-1]["math"]):
        return _result(formulas[-1]["math"]), *formulas[-1].span()
    if whole := _TIME_OR_RATIO.match(text, 0, end):
        return MathResult(whole[0]), *whole.span()
    return MathResult(_as_latex(number), number) if number else None, start, end


def _is_formula(text: str) -> bool:
    return not _PROSE.search(_COMMAND.sub("", text.strip()))


def _result(formula: str) -> MathResult | None:
    formula = regex.sub(r"^[\s*$]+|(?:[\s*.]|(?<!\\)\$)+$", "", formula)
    formula = regex.sub(r"^\\[(\[](.*)\\[)\]]$", r"\1", formula, flags=regex.DOTALL)
    formula = _LABEL.sub("", formula.strip()).strip()
    if number := whole_number(_LAYOUT.sub("", formula)):
        may_be_a_list = regex.fullmatch(r"-?\d+,\d{1,2}", formula)
        return MathResult(formula if may_be_a_list else _as_latex(number), number)
    return MathResult(formula) if formula else None


def _as_latex(number: Number) -> str:
    value = number.value
    if value.denominator == 1:
        return str(value)
    for places in range(1, 51):  # a decimal stays one, as math-verify lets it be rounded
        if 10**places % value.denominator == 0:
            whole, part = divmod(abs(value.numerator) * 10**places // value.denominator, 10**places)
            return f"{'-' * (value < 0)}{whole}.{part:0{places}}"
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


@lru_cache(maxsize=4096)
def _verified(expected: str, given: str) -> bool:
    from math_verify import verify

    return verify(_parsed(expected), _parsed(given), timeout_seconds=_timeout())


@lru_cache(maxsize=4096)
def _parsed(latex: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it would quote whole answers
    boxed = [LatexExtractionConfig(boxed_match_priority=0)]
    options: dict[str, Any] = {"extraction_mode": "first_match", "parsing_timeout": _timeout()}
    return parse(rf"$\boxed{{{latex}}}$", boxed, **options)


def _timeout() -> Any:
    """math-verify times out with a signal, which only the main thread can have."""
    return _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
