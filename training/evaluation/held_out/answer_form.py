"""Whether data teaches one narrow form of answer, which makes a specialist of its model."""

import re
from collections import Counter
from collections.abc import Sequence

from ...data.shapes.labels import are_class_numbers, count_words, is_short_label
from ...scoring.built_in import expected
from ...scoring.parsing import is_json
from ..results.metrics import AnswerForm
from .examples import EvalExample

SAMPLED_ROWS = 400  # enough to show what the answers are like
_NEARLY_ALL = 0.9
_MIN_CALL_SHARE = 0.7  # such data also teaches when to make no call
_SHORT_WORDS = 3
_FENCE = re.compile(r"\A```\w*\s*|\s*```\Z")
_NUMBER = re.compile(r"(?:\\boxed)?\W*\d[\d\s.,/]*\W*")
_SQL = re.compile(
    r"(?:select\s.+\sfrom|with\s+\w+\s+as|insert\s+into|update\s+\S+\s+set|delete\s+from)\s",
    re.IGNORECASE | re.DOTALL,
)


def answer_form(sample: Sequence[EvalExample]) -> AnswerForm | None:
    """From a sample of the training rows. None for answers in prose, or of several forms."""
    rows = [example.row.fields for example in sample]
    if rows and sum(bool(row.get("tool_calls")) for row in rows) >= _MIN_CALL_SHARE * len(rows):
        return "tool calls"
    texts = [_FENCE.sub("", (expected(row) or "").strip()) for row in rows]
    form = _usual_form(texts)
    if form in ("JSON", "SQL") or (form == "numbers" and not are_class_numbers(texts)):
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
    return "short answers" if 0 < count_words(text) <= _SHORT_WORDS else None


def _are_labels(texts: list[str]) -> bool:
    """Short texts that recur. One text alone is no choice."""
    counts = Counter(texts)
    short = sum(n for text, n in counts.items() if is_short_label(text))
    return 2 <= len(counts) <= len(texts) / 2 and short >= _NEARLY_ALL * len(texts)
