"""Each file here would be read whole, or for minutes, without its limit."""

import gzip
import io
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from fournee.training.errors import UserError
from tests.training.data.samples import as_jsonl, faults, numbered, outcomes, rows, write

MB = 1 << 20


def workbook(path, old, new):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["prompt", "completion"])
    book.active.append(["Q", "MARK"])
    book.save(saved)
    with zipfile.ZipFile(saved) as parts, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name in parts.namelist():
            file.writestr(name, parts.read(name).replace(old, new))
    return path


def repeating(text, count):
    answers = pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), pa.array([text]))
    return pa.table({"prompt": list(map(str, range(count))), "completion": answers})


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_a_packed_file_that_expands_hugely_is_refused_and_is_read_once_unpacked(tmp_path, pack):
    content = as_jsonl([{"prompt": "Q", "completion": "a" * MB}] * 20).encode()
    with pytest.raises(UserError, match=r"200 times its size.*unpack it"):
        outcomes(write(tmp_path / "a.jsonl.packed", pack(content)))
    assert len(rows(write(tmp_path / "a.jsonl", content))) == 20


def test_endless_blank_lines_are_refused(tmp_path):
    with pytest.raises(UserError, match="blank lines in a row"):
        outcomes(write(tmp_path / "a.jsonl", as_jsonl(numbered(3)) + "\n" * 1_100_000))


def test_too_many_columns_are_refused(tmp_path):
    with pytest.raises(UserError, match="line 1: more than 16,384 columns"):
        outcomes(write(tmp_path / "a.csv", "prompt,completion" + ",x" * 20_000 + "\na,b" * 9))
    wide = dict.fromkeys(map(str, range(20_000)), 0)
    assert "16,384 columns" in faults(write(tmp_path / "a.jsonl", [*numbered(1), wide]))[0]


def test_a_wide_header_cannot_multiply_short_rows(tmp_path):
    with pytest.raises(UserError, match="1 in 100 of the table's cells"):
        outcomes(write(tmp_path / "a.csv", "prompt,completion" + ",x" * 4000 + "\na,b" * 600))


def test_commas_in_a_tab_separated_cell_are_no_columns(tmp_path):
    assert len(rows(write(tmp_path / "a.tsv", "prompt\tcompletion\nQ\t" + "a," * 20_000))) == 1


def test_a_workbook_with_a_huge_cell_or_a_far_row_is_refused(tmp_path):
    with pytest.raises(UserError, match="100 times its size"):
        outcomes(workbook(tmp_path / "a.xlsx", b"MARK", b"a" * 20 * MB))
    with pytest.raises(UserError, match="a row beyond 1,048,576"):
        outcomes(workbook(tmp_path / "b.xlsx", b'<row r="2"', b'<row r="2000000000"'))


@pytest.mark.parametrize("store_schema", [False, True])
def test_a_parquet_dictionary_is_refused_before_it_fills_the_memory(tmp_path, store_schema):
    options = {"compression": "zstd", "dictionary_pagesize_limit": 8 * MB}
    path = tmp_path / "a.parquet"
    pq.write_table(repeating("a" * 3 * MB, 300), path, store_schema=store_schema, **options)
    with pytest.raises(UserError, match="1,000 times its size"):
        outcomes(path)
    assert pa.default_memory_pool().max_memory() < 500 * MB


def test_a_long_text_in_every_row_of_a_parquet_file_is_no_fault(tmp_path):
    pq.write_table(repeating("the same " * 500, 2000), tmp_path / "a.parquet", compression="zstd")
    assert len(rows(tmp_path / "a.parquet")) == 2000
