import math

import pytest

from fournee.training.errors import UserError
from fournee.training.user_code import load_user_code


def test_a_file_is_read_afresh_and_may_import_its_neighbours(tmp_path):
    (tmp_path / "neighbour_of_mine.py").write_text("STEP = 10\n")
    for value in (1, 2):
        source = f"from neighbour_of_mine import STEP\ndef mine(): return STEP + {value}\n"
        (tmp_path / "mine.py").write_text(source)
        assert load_user_code(f"{tmp_path}/mine.py:mine", "a.key")() == 10 + value


def test_a_module_is_imported():
    assert load_user_code("math:sqrt", "a.key") is math.sqrt


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("score", "write score as file.py:name or module:name"),
        ("absent.py:score", "there is no file absent.py"),
        ("absent:score", "absent cannot be loaded: ModuleNotFoundError"),
        ("math:sqr", "math has no function or class sqr. Did you mean sqrt"),
        ("broken.py:score", r"broken.py cannot be loaded: ZeroDivisionError.*\(broken.py line 2\)"),
    ],
)
def test_a_name_that_cannot_be_loaded_gets_one_message(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    with pytest.raises(UserError, match=f"a.key: {message}"):
        load_user_code(name, "a.key")
