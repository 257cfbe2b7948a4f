"""Labels: the words that say whether an answer is good or bad, and the classes of a text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any

from ...settings.data import LabelValues
from ..sources.records import RowError

# Left out on purpose: positive and negative, which may as well be a text's sentiment.
_VERDICTS = (
    "good/bad desirable/undesirable chosen/rejected accepted/rejected accept/reject "
    "approved/rejected up/down thumbsup/thumbsdown upvote/downvote 👍/👎 like/dislike "
    "liked/disliked helpful/unhelpful correct/incorrect right/wrong pass/fail passed/failed"
)
_TRUTH_VALUES = "true/false t/f yes/no y/n 1/0 1.0/0.0 +1/-1 1.0/-1.0 vrai/faux oui/non"
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")  # Chinese and Japanese: no spaces
_STRUCTURE = re.compile(r"""(\{|```).*|\[\s*([\[{"'\d-].*)?\]""", re.DOTALL)  # unlike `[Bug] UI`
_MAX_LABEL_WORDS, _MAX_SENTENCE_WORDS = 8, 3


def _by_word(pairs: str) -> dict[str, bool]:
    return {
        word: is_good
        for pair in pairs.split()
        for word, is_good in zip(pair.split("/"), (True, False), strict=True)
    }


_BY_VERDICT = _by_word(_VERDICTS)
_USUAL = _BY_VERDICT | _by_word(_TRUTH_VALUES)


def label_of(value: Any, own: LabelValues | None = None) -> bool | None:
    """Whether `value` says good, or None if it says neither. `own` replaces the usual words."""
    if own is None:
        return _USUAL.get(_word(value))
    sides = ((True, own.good), (False, own.bad))
    return next((good for good, words in sides if _word(value) in map(_word, words)), None)


def is_verdict(value: Any) -> bool:
    """Unlike true or 1, such a word judges something whatever its column is called."""
    return _word(value) in _BY_VERDICT


def as_label(value: Any, own: LabelValues | None) -> bool:
    if value is None or not str(value).strip():
        raise RowError("no label, though other rows have one")
    if (label := label_of(value, own)) is None:
        raise RowError(f"the label {str(value)[:40]!r} is neither good nor bad (data.label_values)")
    return label


def count_words(text: str) -> int:
    return len(_WORD.findall(text))


def is_short_label(text: str) -> bool:
    """A few words that are neither a sentence nor JSON."""
    most = _MAX_SENTENCE_WORDS if text.endswith(tuple(".!?。！？")) else _MAX_LABEL_WORDS
    return 0 < count_words(text) <= most and not _STRUCTURE.fullmatch(text)


def are_class_numbers(texts: Collection[str]) -> bool:
    """Classes are numbered from -1, 0 or 1, and a sample lacks few of them."""
    if not all(re.fullmatch(r"-?\d{1,4}", text) for text in texts):
        return False
    numbers = set(map(int, texts))
    return -1 <= min(numbers) <= 1 and max(numbers) <= 1.25 * len(numbers)


def usual_classes(labels: Iterable[Any], rarer: int) -> frozenset[str]:
    """Those of these labels that are not a `rarer` times rarer misspelling of another."""
    counts = Counter(label.strip() for label in labels if isinstance(label, str))
    common = {label: count for label, count in counts.items() if count > rarer}
    return frozenset(
        label
        for label, count in counts.items()
        if not any(
            n > rarer * count and _is_misspelling(label, other) for other, n in common.items()
        )
    )


def as_class(value: Any, classes: Collection[str]) -> Any:
    """A class that is new is taken as it is, unless it misspells a usual one."""
    if not isinstance(value, str) or (value := value.strip()) in classes:
        return value
    if twins := sorted(usual for usual in classes if _is_misspelling(value, usual)):
        raise RowError(
            f"the label {value[:40]!r} looks like a typo for {twins[0]!r} (if it is a class of "
            "its own, name the prompt and the completion in data.columns)"
        )
    return value


def _is_misspelling(one: str, other: str) -> bool:
    """Alike but for case, accents, or one letter of a long word. Of numbers, only 1 and 1.0 are."""
    one, other = _folded(one), _folded(other)
    if one == other or min(len(one), len(other)) < 6 or abs(len(one) - len(other)) > 1:
        return one == other
    if any(map(str.isdigit, one + other)) or min(len(word) for word in _last_words(one, other)) < 3:
        return False
    if one[0] != other[0]:  # typical and atypical
        return False
    shared = sum(block.size for block in SequenceMatcher(None, one, other).get_matching_blocks())
    return shared >= max(len(one), len(other)) - 1


@lru_cache(maxsize=4096)  # each row of a rare class is compared with every usual one
def _folded(label: str) -> str:
    """Only Latin accents go: in other scripts, such a mark makes another letter."""
    letters = unicodedata.normalize("NFD", label.casefold())
    unaccented = unicodedata.normalize("NFC", re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", letters))
    return re.sub(r"^(-?\d+)\.0$", r"\1", unaccented)


def _last_words(*labels: str) -> list[str]:
    """`grade_a` and `grade_b` differ in a word, and not in a letter of one."""
    return [label.replace("_", " ").replace("-", " ").rpartition(" ")[2] for label in labels]


def _word(value: Any) -> str:
    word = "".join(str(value).casefold().replace("_", " ").split()).removesuffix("\ufe0f")
    return word.replace("thumbs-", "thumbs")
