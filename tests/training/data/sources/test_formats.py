import csv
import datetime
import gzip
import io
import json
import random
import struct
from contextlib import suppress

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from fournee.training.data.sources import decoding
from fournee.training.data.sources.records import MAX_CHARACTERS
from fournee.training.data.splits.reading import Bookmark, read_source
from fournee.training.errors import UserError
from fournee.training.settings.data import Source
from tests.training.data.samples import (
    advice_in,
    as_jsonl,
    assistant,
    faults,
    outcomes,
    pairs,
    rows,
    user,
    write,
)

WESTERN = [*"ab ,;|'\"\t\n\\{}[]#", "été ", " où", "œuf", " €", "’", "007", "1.50", "NA", "null"]
ANY = [*WESTERN, "日本", "🥖", "\u2028", "\x85", "\u00a0", "e\u0301", "\ufb01"]


def records(found):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in found]


def as_csv(found, delimiter=",", end="\n", **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end, **options)
    writer.writerows([("Prompt", "Completion"), *found])
    return text.getvalue()


def as_xlsx(*sheets):
    book, stored = openpyxl.Workbook(), io.BytesIO()
    for number, lines in enumerate(sheets):
        sheet = book.create_sheet(f"S{number}")
        for line in lines:
            sheet.append(line)
    book.save(stored)
    return stored.getvalue()


def as_parquet(found):
    stored = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records(found)), stored, row_group_size=3)
    return stored.getvalue()


def as_arrow(found, new):
    table, stored = pa.Table.from_pylist(records(found)), io.BytesIO()
    with new(stored, table.schema) as writer:
        writer.write_table(table)
    return stored.getvalue()


def jsonl(found):
    return as_jsonl(records(found))


def array(found, **options):
    return json.dumps(records(found), ensure_ascii=False, **options)


SAVED = {
    "plain.jsonl": jsonl,
    "escaped.jsonl": lambda found: "\n".join(map(json.dumps, records(found))),
    "bom.jsonl": lambda found: jsonl(found).encode("utf-8-sig"),
    "utf16.jsonl": lambda found: jsonl(found).encode("utf-16"),
    "utf16-big-endian.jsonl": lambda found: ("\ufeff" + jsonl(found)).encode("utf-16-be"),
    "windows.jsonl": lambda found: jsonl(found).replace("\n", "\r\n").encode("cp1252"),
    "blank-rows.jsonl": lambda found: "\n" + jsonl(found).replace("\n", "\n \n"),
    "array.jsonl": array,
    "indented.json": lambda found: array(found, indent=2),
    "lines.json": jsonl,
    "wrapped.json": lambda found: json.dumps({"data": records(found)}, indent=1),
    "objects.json": lambda found: "".join(json.dumps(r, indent=1) for r in records(found)),
    "unnamed-json": lambda found: array(found, indent=2),
    "packed.jsonl.gz": lambda found: gzip.compress(jsonl(found).encode()),
    "frames.jsonl.zst": lambda found: b"".join(
        zstandard.compress(jsonl([p]).encode()) for p in found
    ),
    "plain.csv": as_csv,
    "unnamed-csv": as_csv,
    "quoted.csv": lambda found: as_csv(found, quoting=csv.QUOTE_ALL),
    "excel.csv": lambda found: as_csv(found, end="\r\n").encode("utf-8-sig"),
    "windows.csv": lambda found: as_csv(found, ";").replace("\n", "\r\n").encode("cp1252"),
    "hinted.csv": lambda found: "sep=;\n" + as_csv(found, ";"),
    "titled.csv": lambda found: "Export of March;\n;\n" + as_csv(found, ";") + ";\n\n",
    "plain.tsv": lambda found: as_csv(found, "\t"),
    "unicode-text.txt": lambda found: as_csv(found, "\t", "\r\n").encode("utf-16"),
    "packed.csv.gz": lambda found: gzip.compress(as_csv(found).encode()),
    "groups.parquet": as_parquet,
    "file.arrow": lambda found: as_arrow(found, pa.ipc.new_file),
    "stream.arrow": lambda found: as_arrow(found, pa.ipc.new_stream),
    "titled.xlsx": lambda found: as_xlsx([["March"], [], ["Question", "Answer"], *found]),
}


def drawn_pairs(draw, alphabet):
    def text():
        parts = [*draw.choices(alphabet, k=draw.randint(0, 8)), "x"]
        return "".join(draw.sample(parts, len(parts)))

    return [(text(), text()) for _ in range(draw.randint(1, 8))]


@pytest.mark.parametrize("name", SAVED)
def test_any_text_comes_back_as_typed_however_the_file_was_saved(tmp_path, name):
    draw = random.Random(name)
    for _ in range(8 if name.endswith("xlsx") else 60):
        found = drawn_pairs(draw, WESTERN if name.startswith("windows") else ANY)
        assert pairs(write(tmp_path / name, SAVED[name](found))) == found


DIALECTS = {
    **dict.fromkeys(["plain.csv", "plain.tsv", "plain.jsonl", "groups.parquet"], "plain"),
    **dict.fromkeys(["excel.csv", "unicode-text.txt", "titled.xlsx", "windows.jsonl"], "excel"),
    **dict.fromkeys(["windows.csv", "hinted.csv", "titled.csv"], "excel-semicolon"),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_a_row_knows_which_csv_its_spreadsheet_opens(tmp_path, name):
    (kept,) = outcomes(write(tmp_path / name, SAVED[name]([("où", "ici")])))
    assert kept.dialect == DIALECTS[name]


def test_a_workbook_takes_semicolons_from_the_setting(tmp_path):
    path = write(tmp_path / "a.xlsx", SAVED["titled.xlsx"]([("où", "ici")]))
    assert outcomes(path, delimiter=";")[0].dialect == "excel-semicolon"


def test_below_a_cell_of_several_lines_a_place_also_names_the_spreadsheets_row(tmp_path):
    path = write(tmp_path / "a.csv", 'prompt,completion\n"a\nb\nc",x\n\nd,y\n')
    assert [row.where for row in rows(path)] == ["a.csv line 2", "a.csv line 6 (row 4)"]
    ((earlier, _),) = read_source(Source(source=str(path)).under(2), Bookmark())
    assert earlier[1].row.where == "a.csv line 6"


@pytest.mark.parametrize("name", SAVED)
def test_a_damaged_file_never_ends_in_a_traceback(tmp_path, name):
    draw = random.Random(name)
    whole = write(tmp_path / name, SAVED[name](drawn_pairs(draw, WESTERN))).read_bytes()
    refused = 0
    for _ in range(40):
        at = draw.randrange(len(whole))
        damaged = whole[:at] + draw.choice([b"", draw.randbytes(3) + whole[at + 3 :]])
        refused += 1
        with suppress(UserError):
            refused -= not faults(write(tmp_path / name, damaged))
    assert refused


@pytest.mark.parametrize("name", ["packed.jsonl.gz", "groups.parquet", "array.jsonl"])
def test_a_file_that_was_cut_short_is_not_taken_for_a_whole_one(tmp_path, name):
    whole = write(tmp_path / name, SAVED[name]([("a", "b"), ("c", "d")])).read_bytes()
    with pytest.raises(UserError, match=r"damaged|cut short"):
        outcomes(write(tmp_path / name, whole[:-1]))


def test_zstd_that_was_cut_short_is_refused(tmp_path):
    packed = zstandard.compress(jsonl([("a", "b")] * 9).encode())
    with pytest.raises(UserError, match="damaged"):
        outcomes(write(tmp_path / "a.jsonl.zst", packed[:-2]))


@pytest.mark.parametrize("name", ["file.arrow", "stream.arrow"])
def test_an_arrow_file_with_damaged_offsets_is_refused(tmp_path, name):
    whole = SAVED[name]([("abc", "d"), ("efgh", "i")])
    damaged = whole.replace(struct.pack("<3i", 0, 3, 7), struct.pack("<3i", 0, 2**30, 7))
    assert damaged != whole
    with pytest.raises(UserError, match=f"{name} is damaged"):
        outcomes(write(tmp_path / name, damaged))


@pytest.mark.parametrize("indent", [None, 1])
def test_a_wrapped_array_may_be_larger_than_a_row(tmp_path, indent):
    found = [(str(n), "x" * (MAX_CHARACTERS // 4)) for n in range(5)]
    wrapped = json.dumps({"version": 1, "data": records(found), "count": 5}, indent=indent)
    assert pairs(write(tmp_path / "a.json", wrapped)) == found


def test_a_binary_column_of_parquet_is_read_only_if_it_is_used(tmp_path):
    path, image = tmp_path / "a.parquet", {"bytes": b"pixels"}
    pq.write_table(pa.table({"image": [image], "q": ["Q"], "a": [b"A"]}), path)
    column = pq.read_metadata(path).row_group(0).column(0)
    start = column.dictionary_page_offset
    with path.open("r+b") as file:  # reading it would now fail
        file.seek(start + 1)
        file.write(b"\xff" * (column.total_compressed_size - 1))
    assert pairs(path, ignore_columns=["image"]) == [("Q", "A")]
    with pytest.raises(UserError, match="damaged"):
        outcomes(path, columns={"completion": "image.bytes"})


def test_the_nulls_that_parquet_adds_to_tool_arguments_are_not_data(tmp_path):
    def calling(**arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {"messages": [user("Q"), assistant("", tool_calls=[call])]}

    chats = [calling(item="rye"), calling(hour=4)]
    pq.write_table(pa.Table.from_pylist(chats), tmp_path / "a.parquet")
    paths = tmp_path / "a.parquet", write(tmp_path / "a.jsonl", chats)
    from_parquet, from_json = ([row.messages for row in rows(path)] for path in paths)
    assert from_parquet == from_json


def test_numbers_stay_as_typed_and_unused_columns_may_change_type(tmp_path):
    lines = (
        '{"prompt": "a", "completion": 1.50, "time": "2025-08-01"}\n'
        '{"prompt": 12345678901234567890, "completion": false, "time": 1690876800}\n'
        '{"time": [{}], "completion": "2025-08-01", "prompt": 1e3}\n'
    )
    assert pairs(write(tmp_path / "a.jsonl", lines)) == [
        ("a", "1.50"),
        ("12345678901234567890", "false"),
        ("1e3", "2025-08-01"),
    ]


def test_a_workbook_gives_its_cells_as_they_are_shown(tmp_path):
    cells = [["q", "a"], [3, 0.1 + 0.2], [datetime.datetime(2025, 8, 1), True]]
    found = pairs(write(tmp_path / "a.xlsx", as_xlsx([["Notes"]], cells)))
    assert found == [("3", "0.3"), ("2025-08-01", "TRUE")]


def test_a_workbook_with_two_likely_sheets_asks_which(tmp_path):
    path = write(tmp_path / "a.xlsx", as_xlsx([["q", "a"], ["1", "2"]], [["q", "a"], ["3", "4"]]))
    with pytest.raises(UserError, match=r"S0, S1\. Set data\.sheet"):
        outcomes(path)
    assert pairs(path, sheet="S1") == [("3", "4")]


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        (
            "a.jsonl",
            '{"q": "1", "a": "2"}\n\n{"q": "3", \n{"q": "5", "a": "6"}',
            "3: not valid JSON",
        ),
        (
            "a.json",
            '[\n{"q": "1", "a": "2"},\n{"q": "3"},\n{"q": "5", "a": "6"}]',
            "3: an empty ans",
        ),
        ("a.csv", 'q,a\n"1\n1",2\n3,four, five\n5,6\n', "4 (row 3): 3 cells in a table of 2"),
        ("a.csv", 'q,a\n1,2\n"3,4\n5,6\n', "3: a quote is not closed"),
    ],
)
def test_a_bad_row_is_told_with_its_line_and_spares_the_others(tmp_path, name, content, fault):
    path = write(tmp_path / name, content)
    (found,) = faults(path)
    assert found.startswith(f"{name} line {fault}")
    assert len(outcomes(path)) == 3


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        (f'"{"x" * MAX_CHARACTERS}"', "4,000,000 characters"),
        ("[" * 70 + "]" * 70, "64 levels"),
        ("[" * 100_000, "64 levels"),
    ],
    ids=["long", "deep", "endless"],
)
def test_a_row_beyond_the_limits_is_a_bad_row(tmp_path, value, limit):
    good = '{"q": "1", "a": "2"}\n'
    (found,) = faults(write(tmp_path / "a.jsonl", f'{good}{{"q": "1", "a": {value}}}\n{good}'))
    assert found.startswith("a.jsonl line 2")
    assert limit in found


def test_a_file_in_another_script_is_not_read_as_windows_1252(tmp_path):
    path = write(tmp_path / "a.csv", "q,a\nпривет,хлеб\n".encode("cp1251"))
    with pytest.raises(UserError, match="neither valid UTF-8") as refusal:
        outcomes(path)
    assert pairs(path, **advice_in(refusal.value)[0]) == [("привет", "хлеб")]
    with pytest.raises(UserError, match="unknown encoding"):
        outcomes(path, encoding="klingon")


def test_utf_16_without_its_mark_needs_the_setting(tmp_path):
    path = write(tmp_path / "a.csv", "q,a\né,è\n".encode("utf-16-le"))
    with pytest.raises(UserError, match=r"data\.encoding \(utf-16-le"):
        outcomes(path)
    assert pairs(path, encoding="utf-16-le") == [("é", "è")]


def test_a_stray_byte_spoils_only_its_row_once_the_encoding_is_named(tmp_path):
    path = write(tmp_path / "a.csv", "q,a\né,è\n3,?\n".encode().replace(b"?", b"\xff"))
    with pytest.raises(UserError, match=r"data\.encoding: utf-8"):
        outcomes(path)
    (fault,) = faults(path, encoding="utf-8")
    assert fault.startswith("a.csv line 3: bytes that are not")


def test_windows_1252_may_show_late_in_a_file(tmp_path):
    found = [("a" * 999, "b")] * 999 + [("café", "thé")]
    assert pairs(write(tmp_path / "a.jsonl", jsonl(found).encode("cp1252"))) == found


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_the_sample_of_a_large_file_may_end_anywhere(tmp_path, monkeypatch, encoding):
    text = "é 🥖 日本’ " * 20
    path = write(tmp_path / "a.txt", ("\ufeff" * ("be" in encoding) + text).encode(encoding))
    for size in range(40, 80):
        monkeypatch.setattr(decoding, "_SAMPLE_BYTES", size)
        assert rows(path)[0].text == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"%PDF-1.7", "a PDF"), (b"version https://git-lfs", "LFS"), (bytes(99), "not a text file")],
)
def test_what_is_no_data_is_named(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        outcomes(write(tmp_path / "a.jsonl", content))


def test_quotes_in_a_tsv_without_quoting_are_text(tmp_path):
    path = write(tmp_path / "a.tsv", '"Oui", dit-il\t5" disk\nb\tc\n')
    found = pairs(path, columns={"prompt": 1, "completion": 2})
    assert found == [('"Oui", dit-il', '5" disk'), ("b", "c")]


@pytest.mark.parametrize(
    ("unit", "documents"),
    [("file", [" a\nb\n\nc\n"]), ("paragraph", [" a\nb", "c"]), ("line", [" a", "b", "c"])],
)
def test_a_text_file_is_cut_into_the_documents_asked_for(tmp_path, unit, documents):
    path = write(tmp_path / "a.txt", " a\r\nb\r\n\r\nc\r\n")
    assert [row.text for row in rows(path, documents=unit)] == documents


def test_a_text_file_of_any_size_is_read_whole_in_parts(tmp_path):
    text = "pain " * 900_000 + "\nfin\n"
    parts = [row.text for row in rows(write(tmp_path / "a.txt", text))]
    assert len(parts) > 1
    assert "".join(parts) == text
