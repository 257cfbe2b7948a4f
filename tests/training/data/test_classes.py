import pytest

from fournee.training.errors import UserError
from tests.training.data.samples import faults, pairs, write


def classified(tmp_path, *labels):
    lines = "".join(f"text {n},{label}\n" for n, label in enumerate(labels))
    return write(tmp_path / "a.csv", f"text,label\n{lines}")


@pytest.mark.parametrize("slip", ["postive", "Positive", "positvie", "positivee"])
def test_a_misspelt_class_is_a_bad_row_unless_the_user_names_the_columns(tmp_path, slip):
    path = classified(tmp_path, *["positive", "negative"] * 6, slip)
    (fault,) = faults(path)
    assert f"line 14: the label {slip!r} looks like a typo for 'positive'" in fault
    assert pairs(path, columns={"prompt": "text", "completion": "label"})[-1][1] == slip


@pytest.mark.parametrize("slip", ["Degat", "De\u0301ga\u0302t"])
def test_a_class_with_its_accents_left_out_or_typed_apart_is_misspelt(tmp_path, slip):
    (fault,) = faults(classified(tmp_path, *["Dégât", "Retard"] * 6, slip))
    assert "looks like a typo for 'Dégât'" in fault


@pytest.mark.parametrize(
    ("usual", "rare"),
    [("typical", "atypical"), ("LABEL_1", "LABEL_2"), ("grade_a", "grade_b"), ("spam", "scam")],
)
def test_a_rare_class_is_a_class(tmp_path, usual, rare):
    path = classified(tmp_path, *[usual] * 12, rare, f"{usual} ")
    assert [label for _, label in pairs(path)[-2:]] == [rare, usual]


@pytest.mark.parametrize(
    ("table", "column"),
    [
        (
            "tweet_id,airline_sentiment,airline,text\n1,bad,X,late\n2,fine,Y,ok\n",
            "airline_sentiment",
        ),
        ("id,text,toxic,insult\n1,you fool,1,1\n2,hello,0,0\n", "toxic"),
    ],
)
def test_a_class_among_other_columns_is_asked_about(tmp_path, table, column):
    with pytest.raises(UserError, match=f"{column!r} looks like the answer"):
        pairs(write(tmp_path / "a.csv", table))
