"""Extract an answer's normalized words, its multiple-choice letters or its JSON."""

import json
import unicodedata
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

import regex

ALPHABETS = ("ABCDEFGHIJ", "АБВГДЕ", "ΑΒΓΔΕ")  # Latin, Cyrillic and Greek

_LABEL_WRAPPERS = " \"'`*“”„‘’«»「」"
_IDEOGRAPHIC = r"\p{Han}\p{Hiragana}\p{Katakana}"
_UNSPACED = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
UNSPACED = regex.compile(rf"[{_UNSPACED}]+")
"""Scripts that are spelt in letters, with no space between words."""
_WORD = regex.compile(
    rf"[{_IDEOGRAPHIC}]|[{_UNSPACED}]+|(?:(?<!\w)-(?=\d))?"  # a minus belongs to its number
    rf"[[\p{{L}}\p{{M}}\p{{N}}_\u200c\u200d]--[{_IDEOGRAPHIC}{_UNSPACED}]]+",
    regex.VERSION1,
)
_ANSWER = (
    r"(?i:(?<!wrong |incorrect )answers?|(?:correct|best|right|final) (?:option|choice)s?"
    r"|r[ée]ponses?|antwort(?:en)?|antwoord|respuestas?|respostas?|rispost[ae]"
    r"|odpowiedź|cevap|jawaban(?:nya)?|đáp án|ответы?|відповідь|απάντηση"
    r"|答案|答え|正解|解答|정답|答|उत्तर|คำตอบ|الإجابة|الجواب)"
)
_IS = (
    r"(?i:\W*(?:correct[aeo]s?|corretta|correta|is|are|est|sont|ist|sind|lautet|es|son|é|è|la|to|là"
    r"|adalah|option|είναι|应该?|是|为|為|选|は|은|는|है|คือ|هي|هو))"
)
STATES_THE_ANSWER = rf"{_ANSWER}(?:{_IS}{{1,3}}|[ *\"']*[:：])"
"""A pattern for `Answer:` and `the answer is`, in some twenty languages."""
_TYPOGRAPHY = str.maketrans("’‘“”−", "''\"\"-")
_BOX = r"\\boxed(?:\{\\text(?:bf)?)?"
_IS_WRONG = r"\W*(?:is|are) (?:wrong|incorrect|not)\b"
_AND = (
    r"(?:\s*[,;|&/+、،和与與及と와과]\s*(?:and\s+)?"
    r"|\s+(?:and|et|und|en|y|e|i|и|και|ve|dan|và|और|و)\s+)"
)


def normalize(text: str) -> str:
    """Normalize case, spacing, typography and a final full stop."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("i\u0307", "i")  # Turkish İ
    return " ".join(folded.translate(_TYPOGRAPHY).split()).rstrip(".。।۔።։")


def plain_label(text: str) -> str:
    """The same for all spellings that count as one label."""
    return normalize(normalize(text).strip(_LABEL_WRAPPERS) or text)


def words(text: str) -> list[str]:
    """Split into words. A Chinese character counts as one, and so do three Thai letters."""
    found = []
    for word in _WORD.findall(normalize(text)):
        letters = regex.findall(r"\X", word) if UNSPACED.match(word) else [word]
        found += ["".join(letters[at : at + 3]) for at in range(max(1, len(letters) - 2))]
    return found


def choices_in(text: str, alphabet: str = ALPHABETS[0]) -> set[str] | None:
    """The letters that are stated as the answer, or that open the text, or else its last ones."""
    text = unicodedata.normalize("NFKC", text).strip()
    lower = alphabet.lower()
    if regex.fullmatch(rf"\W*[{lower}](?:\W+[{lower}])*\W*", text):
        return set(text.upper()) & set(alphabet)
    for pattern in _choice_patterns(alphabet):
        if found := list(pattern.finditer(text)):
            return set(regex.sub(_AND, " ", found[-1]["letters"]).upper()) & set(alphabet)
    return None


@cache
def _choice_patterns(alphabet: str) -> list[regex.Pattern[str]]:
    # Only a script with capitals joins a letter into a word: 答案是C has a letter of its own.
    start, end = r"(?<![\p{LC}\d])", r"(?![\p{LC}\p{M}\d]|['’]\p{L})"
    letter = rf"[{alphabet}]{end}"
    no_word = r"(?!(?<=[AEIАВ])\s+(?!(?:is|ist|est|es|è|é)\b)\p{Ll})"  # "A cat" chooses nothing
    listed = rf"{start}(?P<letters>{letter}(?:\)?{_AND}\(?{letter})*){no_word}"
    joined = (
        rf"{start}(?=[{alphabet}]{{2}})(?P<letters>{'?'.join(alphabet)}?){end}"  # BD, in that order
    )
    lower = rf"[{alphabet.lower()}]"
    # A lower-case letter is a word or a variable, unless the sentence stops at it.
    in_lower = rf"{start}(?P<letters>{lower}(?:{_AND}{lower})*)(?=[.,)}}*](?!\w)|\n|$| because)"
    patterns = (
        rf"(?:{STATES_THE_ANSWER}|{_BOX})\W*(?:{listed}|{joined}|{in_lower})",
        rf"{_ANSWER}\W*(?>{listed}|{joined})(?!{_IS_WRONG})",  # "Answer A" may only discuss it
        rf"^\W*{joined}\W*$",
        rf"^\W*{listed}",
        rf"(?>{listed})(?!{_IS_WRONG})",
        listed,
    )
    return [regex.compile(pattern) for pattern in patterns]


def is_json(text: str) -> bool:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is Python's, not JSON's")

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True


def first_json(text: str) -> Any:
    """The first object or array in a text, whatever stands around it."""
    for opening in regex.finditer(r"[{\[]", text):
        with suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text, opening.start())[0]
    return None


def leaves(value: Any, path: tuple[str | int, ...] = ()) -> dict[tuple[str | int, ...], Any]:
    """Each innermost value by its path. 1 equals 1.0 there, and does not equal true."""
    if not (isinstance(value, dict | list) and value):
        return {path: (repr(value),) if isinstance(value, bool | dict | list) else value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, part in parts for at, leaf in leaves(part, (*path, key)).items()}
