"""Whether data teaches one narrow form of answer, which makes a specialist of its model."""

import re
from collections import Counter
from collections.abc import Sequence

from ...scoring.built_in import expected
from ...scoring.parsing import is_json
from ..results.metrics import AnswerForm
from .examples import EvalExample

_NEARLY_ALL = 0.9
_MOST_CALLS = 0.7  # such data also teaches when to make no call
_LABEL_WORDS, _SHORT_WORDS = 8, 3
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")  # Chinese and Japanese: no spaces
_FENCE = re.compile(r"\A```\w*\s*|\s*```\Z")
_NUMBER = re.compile(r"(?:\\boxed)?\W*\d[\d\s.,/]*\W*")
_SQL = re.compile(
    r"(?:select\s.+\sfrom|with\s+\w+\s+as|insert\s+into|update\s+\S+\s+set|delete\s+from)\s",
    re.IGNORECASE | re.DOTALL,
)


def answer_form(sample: Sequence[EvalExample]) -> AnswerForm | None:
    """From a sample of the training rows. None for answers in prose, or of several forms."""
    rows = [example.row.fields for example in sample]
    if rows and sum(bool(row.get("tool_calls")) for row in rows) >= _MOST_CALLS * len(rows):
        return "tool calls"
    texts = [_FENCE.sub("", (expected(row) or "").strip()) for row in rows]
    form = _usual_form(texts)
    if form in ("JSON", "SQL") or (form == "numbers" and not _number_classes(texts)):
        return form
    return "labels" if _are_labels(texts) else form


def _usual_form(texts: list[str]) -> AnswerForm | None:
    forms: list[AnswerForm | None] = [_form_of(text) for text in texts]
    for form in forms:
        if forms.count(form) >= _NEARLY_ALL * len(forms):
            return form
    return None


def _form_of(text: str) -> AnswerForm | None:
    if text.startswith(("{", "[")) and is_json(text):
        return "JSON"
    if _SQL.match(text):
        return "SQL"
    if _NUMBER.fullmatch(text):
        return "numbers"
    return "short answers" if 0 < len(_WORD.findall(text)) <= _SHORT_WORDS else None


def _are_labels(texts: list[str]) -> bool:
    """Short texts that recur. One text alone is no choice."""
    counts = Counter(texts)
    short = sum(n for text, n in counts.items() if _may_be_label(text))
    return 2 <= len(counts) <= len(texts) / 2 and short >= _NEARLY_ALL * len(texts)


def _may_be_label(text: str) -> bool:
    is_sentence = text.endswith(tuple(".!?。！？"))
    return 0 < len(_WORD.findall(text)) <= (_SHORT_WORDS if is_sentence else _LABEL_WORDS)


def _number_classes(texts: list[str]) -> bool:
    """Classes are numbered from -1, 0 or 1, and a sample lacks few of them."""
    if not all(re.fullmatch(r"-?\d{1,4}", text) for text in texts):
        return False
    numbers = set(map(int, texts))
    return -1 <= min(numbers) <= 1 and max(numbers) <= 1.25 * len(numbers)
