import random

import pytest

from fournee.training.data.splits.download import gather_rows
from fournee.training.data.tokens.overlap import copied_prompts
from fournee.training.settings.data import DataSettings
from tests.training.data.samples import WHOLE, user, write

INSTRUCTION = "Read the ticket below with care, and name the one team that should take it on. " * 3
KNOWN = [
    "My new card has still not come after three weeks, and I need it for a trip on Monday.",
    "请问我的新卡什么时候才能寄到我家里",
    "What is 37 + 45?",
    "",
]


def tickets(count):
    draw = random.Random(0)
    return [" ".join(f"w{draw.randrange(500)}" for _ in range(12)) for _ in range(count)]


def stored(folder, prompts):
    source = write(folder / "a.jsonl", [{"prompt": p, "completion": "cards"} for p in prompts])
    (folder / "rows").mkdir()
    gather_rows(DataSettings(source=str(source), **WHOLE), folder / "rows")
    return folder / "rows"


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return stored(
        tmp_path_factory.mktemp("overlap"), [INSTRUCTION + t for t in KNOWN + tickets(60)]
    )


@pytest.mark.parametrize(
    ("text", "is_copy"),
    [
        (
            "my new CARD has still not come after three weeks and I need it for a trip on monday",
            True,
        ),
        (
            "My new card has still not come after four weeks, and I need it for a trip on Monday.",
            True,
        ),
        ("请问我的新卡什么时候才能寄到我家里呢？", True),
        ("", True),
        ("My new card has come, but the shop would not take it on Monday.", False),
        ("What is 37 - 45?", False),
        ("Refund?", False),
    ],
)
def test_a_near_copy_is_told_by_its_own_words_and_not_by_the_instruction(rows, text, is_copy):
    assert copied_prompts(rows, [[user(INSTRUCTION + text)]]) == [is_copy]


def test_the_same_subject_in_another_common_question_is_no_copy(tmp_path):
    forms = ("Is it raining in town{}?", "What is the population in town{}?")
    rows = stored(tmp_path, [forms[n % 2].format(n) for n in range(40)])
    asked = [forms[1].format(0), forms[0].format(0) + "!"]
    assert copied_prompts(rows, [[user(text)] for text in asked]) == [False, True]
