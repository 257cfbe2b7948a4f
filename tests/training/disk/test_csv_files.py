import csv

import pytest

from fournee.training.disk.csv_files import csv_cell, write_csv


@pytest.mark.parametrize(
    "text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "＝1", "+33 6 12 34"]
)
def test_a_cell_that_begins_like_a_formula_stays_text(text):
    assert csv_cell(text) == f"'{text}"


@pytest.mark.parametrize("text", ["-3", "+1.5", "-1,5", "-2e-5", "-7%", "-", "a=b", "007", ""])
def test_numbers_and_other_text_are_unchanged(text):
    assert csv_cell(text) == text


@pytest.mark.parametrize("text", ["-1 234,50", "-12,50\xa0€", "-5,5 %", "-$1,200.00"])
def test_a_negative_amount_still_counts_in_a_sum(text):
    assert csv_cell(text) == text


@pytest.mark.parametrize(
    ("dialect", "expected"),
    [
        ("plain", "a,b\r\nv1.2;é,-0.5\r\n"),
        ("excel", "\ufeffa,b\r\nv1.2;é,-0.5\r\n"),
        ("excel-semicolon", '\ufeffa;b\r\n"v1.2;é";-0,5\r\n'),
    ],
)
def test_each_spreadsheet_gets_its_own_marks(tmp_path, dialect, expected):
    write_csv(tmp_path / "rows.csv", "ab", [["v1.2;é", -0.5]], dialect)
    assert (tmp_path / "rows.csv").read_bytes().decode() == expected


def test_the_file_reads_back_and_a_failure_keeps_the_old_one(tmp_path):
    path = tmp_path / "rows.csv"
    write_csv(path, ["=name", "b"], [['é, "x"\nnext', None], [-0.5, {"on": True}]])
    with pytest.raises(ZeroDivisionError):
        write_csv(path, ["a"], ([1 / n] for n in (1, 0)))
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["'=name", "b"], ['é, "x"\nnext', ""], ["-0.5", '{"on": true}']]
    assert list(tmp_path.iterdir()) == [path]
