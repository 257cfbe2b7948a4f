import json
import random

import pytest

from fournee.training.data.splits.rows import read_rows
from fournee.training.data.summary import SPLITS
from fournee.training.errors import UserError
from tests.training.data.samples import WHOLE, as_jsonl, gather, numbered, write


def prompts(folder, split):
    return [row.prompt for row in read_rows(folder, split)]


@pytest.mark.parametrize("seed", range(10))
def test_no_prompt_is_on_two_sides_and_every_row_is_accounted_for(tmp_path, seed):
    draw = random.Random(seed)
    spellings = ["pain {}", "Pain  {}", "PAIN {} "]
    records = [
        {
            "prompt": draw.choice(spellings).format(draw.randrange(60)),
            "completion": draw.randrange(3),
        }
        for _ in range(300)
    ]
    source = write(tmp_path / "a.jsonl", records)
    summary = gather(tmp_path / "rows", source, validation_size=0.1, split_seed=seed)
    sides = [{p.split()[1] for p in prompts(tmp_path / "rows", split)} for split in SPLITS]
    assert all(sides)
    assert sum(map(len, sides)) == len(set().union(*sides))
    assert sum(summary.rows.values()) == len(set(map(str, records)))
    assert sum(summary.rows.values()) + summary.dropped["duplicate"] == summary.records == 300


def test_sizes_are_shares_or_counts_and_the_order_of_rows_does_not_matter(tmp_path):
    sizes = {"validation_size": 0.1, "test_size": 7}
    summary = gather(tmp_path / "a", write(tmp_path / "a.jsonl", numbered(200)), **sizes)
    gather(tmp_path / "b", write(tmp_path / "b.jsonl", numbered(200)[::-1]), **sizes)
    assert summary.rows == {"train": 173, "validation": 20, "test": 7}
    assert set(prompts(tmp_path / "a", "test")) == set(prompts(tmp_path / "b", "test"))
    with pytest.raises(UserError, match=r"data\.test_size is 500 rows"):
        gather(tmp_path / "c", tmp_path / "a.jsonl", test_size=500)


@pytest.mark.parametrize(("count", "split"), [(1, [1, 0, 0]), (2, [1, 0, 1]), (3, [1, 1, 1])])
def test_the_smallest_data_sets_keep_a_training_row(tmp_path, count, split):
    summary = gather(tmp_path / "rows", write(tmp_path / "a.jsonl", numbered(count)))
    assert list(summary.rows.values()) == split


def test_one_long_document_is_held_out_in_parts_that_make_it_up(tmp_path):
    text = "".join(f"Line {n} of the play.\n" for n in range(2000))
    summary = gather(tmp_path / "rows", write(tmp_path / "a.txt", text))
    assert "".join(row.text for s in SPLITS for row in read_rows(tmp_path / "rows", s)) == text
    assert summary.characters["test"] == pytest.approx(len(text) * 0.05, rel=0.05)


def test_a_validation_file_is_used_whole_and_its_prompts_leave_training(tmp_path):
    source = write(tmp_path / "a.jsonl", numbered(20))
    own = write(tmp_path / "v.csv", "q,a\nQuestion 3,other\nnew,one\n")
    summary = gather(tmp_path / "rows", source, validation_source=str(own), test_size=0)
    assert prompts(tmp_path / "rows", "validation") == ["Question 3", "new"]
    assert "question 3" not in prompts(tmp_path / "rows", "train")
    assert summary.shared_prompts == {"validation": 1}


def test_a_bad_row_stops_the_run_or_is_saved_with_its_reason(tmp_path):
    source = write(tmp_path / "a.jsonl", as_jsonl(numbered(2)) + '{"prompt": "alone"}\n')
    with pytest.raises(UserError, match=r"a\.jsonl line 3: an empty answer.*on_bad_row: skip"):
        gather(tmp_path / "stop", source)
    assert gather(tmp_path / "skip", source, on_bad_row="skip").dropped == {"bad row": 1}
    assert json.loads((tmp_path / "skip/skipped.jsonl").read_text()) == {
        "where": "a.jsonl line 3",
        "reason": "an empty answer",
        "row": {"prompt": "alone"},
    }


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("", {}, "has no rows"),
        (numbered(3), {"min_characters": 99}, r"shorter than data\.min_characters: 3"),
    ],
)
def test_a_source_that_gives_nothing_says_why(tmp_path, content, settings, message):
    with pytest.raises(UserError, match=message):
        gather(tmp_path / "rows", write(tmp_path / "a.jsonl", content), **settings)


@pytest.mark.parametrize(("limit", "kept"), [({"rows": 3}, 3), ({"shards": 2}, 10)])
def test_nothing_beyond_a_limit_is_read(tmp_path, limit, kept):
    write(tmp_path / "in/0.jsonl", numbered(5))
    write(tmp_path / "in/1.jsonl", numbered(5, "other"))
    write(tmp_path / "in/2.jsonl", b"\x1f\x8b damaged")
    assert gather(tmp_path / "rows", tmp_path / "in", limit=limit).records == kept


def test_a_folder_gives_its_data_files_but_not_its_held_out_split(tmp_path):
    for name in ("train-1.jsonl", "deep/extra.jsonl", "test.jsonl", ".hidden.jsonl"):
        write(tmp_path / "in[1]" / name, numbered(1, name))
    write(tmp_path / "in[1]/README.md", "About the data")
    gather(tmp_path / "a", tmp_path / "in[1]", **WHOLE)
    assert prompts(tmp_path / "a", "train") == ["deep/extra.jsonl 0", "train-1.jsonl 0"]
    gather(tmp_path / "b", tmp_path / "in[1]", split="test", **WHOLE)
    assert prompts(tmp_path / "b", "train") == ["test.jsonl 0"]
    gather(tmp_path / "c", tmp_path / "in*/t*.jsonl", **WHOLE)
    assert prompts(tmp_path / "c", "train") == ["test.jsonl 0", "train-1.jsonl 0"]


def test_a_linked_subfolder_is_read_and_a_loop_of_links_ends(tmp_path):
    write(tmp_path / "in/a.jsonl", numbered(1, "own"))
    write(tmp_path / "elsewhere/b.jsonl", numbered(1, "linked"))
    (tmp_path / "in/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "in")
    assert gather(tmp_path / "rows", tmp_path / "in", **WHOLE).records == 2
    assert prompts(tmp_path / "rows", "train") == ["own 0", "linked 0"]


def test_chats_and_plain_text_are_not_mixed(tmp_path):
    mix = [str(write(tmp_path / "a.jsonl", numbered(2))), str(write(tmp_path / "b.txt", "Prose"))]
    with pytest.raises(UserError, match=r"b\.txt line 1: chats and plain text"):
        gather(tmp_path / "rows", mix=mix)


def test_a_misspelt_file_gets_a_suggestion(tmp_path):
    write(tmp_path / "chats.jsonl", numbered(1))
    with pytest.raises(UserError, match=r"Did you mean .*chats\.jsonl"):
        gather(tmp_path / "rows", tmp_path / "chat.jsonl")
