import pytest

from fournee.training.errors import UserError
from fournee.training.scoring.metric import Reward, load_metric


def metric(folder, body, seconds=None):
    """One from outside the package."""
    (folder / "score.py").write_text(f"import os, time\ndef reward(answer, row):\n    {body}\n")
    return load_metric(f"{folder}/score.py:reward", "evaluate.metrics", seconds)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return answer == ' x'", Reward(value=1, identity="x")),
        ("return 0", Reward(value=0, identity="x")),
        ("return 2, 'X'", Reward(value=2, identity="X")),
        ("return None", None),
        ("return float('nan')", None),
    ],
)
def test_what_a_metric_may_return(tmp_path, body, expected):
    assert metric(tmp_path, body)(" x", {"prompt": ""}) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return row['sum']", r"failed on the answer 'x': KeyError: 'sum' \(score.py line 3\)"),
        ("return 'good'", "returned 'good'. Return a number"),
        ("return (", "cannot be loaded: SyntaxError"),
    ],
)
def test_a_faulty_metric_gets_one_message(tmp_path, body, message):
    with pytest.raises(UserError, match=message):
        metric(tmp_path, body)("x", {"prompt": ""})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return row['sum']", r"failed on the answer 'x': KeyError: 'sum' \(score.py line 4\)"),
        ("while True: pass", "did not return within 1 s. Fix it, or raise evaluate.metric_seconds"),
        ("os._exit(3)", "its process ended with the status 3"),
        ("return None", "gave no finite number"),
        ("return float('nan')", "gave no finite number"),
        ("return lambda: 1", "Return a number"),
    ],
)
def test_a_metric_that_raises_hangs_or_gives_no_number_is_named_with_its_row(
    tmp_path, body, message
):
    faulty = metric(tmp_path, f"if answer == 'x':\n        {body}\n    return 2", seconds=1)
    with pytest.raises(UserError, match=f"rows.csv line 7: .*{message}"):
        faulty.score("x", {}, "rows.csv line 7")
    assert faulty.score("y", {}, "rows.csv line 8") == 2
