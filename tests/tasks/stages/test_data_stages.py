"""The download, tokenizer and tokenize stages, in a workspace."""

import gzip
import io
import json
import shutil
import signal
from contextlib import chdir

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fournee.tasks.stages import download, tokenize, tokenizer
from fournee.tasks.workspace.results.prepared_data import build_once, delete_unused_data
from fournee.training.data.splits.rows import read_rows, read_summary
from fournee.training.data.store import TokenStore
from fournee.training.data.tokens.tokenizer import load_tokenizer
from fournee.training.errors import UserError
from tests.s3_server import running_s3
from tests.training.data.dataset_server import REPO, serving_dataset
from tests.training.data.samples import WHOLE, as_jsonl, assistant, numbered, user, write
from tests.workspaces import make_workspace

# A stage's own command, with every batch a shard, which kills itself in the third.
KILLED = """
import itertools, os, runpy
from fournee.training.data import shards
from fournee.training.data.tokens import tokenizing

shards.SHARD_BYTES, tokenizing._BATCH_BYTES = 1, 30_000
calls, note = itertools.count(1), shards.ShardLog.note
shards.ShardLog.note = lambda *a: os.kill(os.getpid(), 9) if next(calls) == 3 else note(*a)
runpy.run_module("fournee.tasks", run_name="__main__")
"""
CARD = """---
configs:
- config_name: fr
  data_files:
  - {split: train, path: fr/train-*}
  - {split: extra, path: fr/extra-*}
- config_name: en
  data_files: en/*
---
"""


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file):
    return make_workspace(tmp_path / "w", tiny_model_folder, chats_file)


def prepare(workspace, name="tiny", overrides=()):
    with chdir(workspace.root):
        job = workspace.job(name, overrides)
        for stage in (download, tokenizer, tokenize):
            stage.run(job)
    return job.layout


def parquet(records):
    stored = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), stored)
    return stored.getvalue()


def test_the_run_names_the_columns_that_are_left_out(workspace, caplog):
    write(workspace.root / "a.jsonl", [record | {"id": 1} for record in numbered(9)])
    with caplog.at_level("INFO"):
        prepare(workspace, overrides=["data.source=a.jsonl"])
    assert "Left out: the column 'id' of a.jsonl." in caplog.text


@pytest.mark.parametrize("positions", [3000, 100_000])
def test_the_default_length_follows_the_data_as_far_as_the_model_allows(workspace, positions):
    shutil.copytree(workspace.root / "model", model := workspace.root / "long")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": positions}))
    write(workspace.root / "a.jsonl", [*numbered(9), {"prompt": "Q", "completion": "~" * 4000}])
    own = {"model": {"name": "long"}, "data": {"source": "a.jsonl", **WHOLE}}
    (workspace.root / "params.yaml").write_text(json.dumps({"experiments": {"long": own}}))
    store = TokenStore(prepare(workspace, "long").tokens / "train")
    assert store.max_length == store.lengths.max()
    assert store.max_length == 3000 if positions == 3000 else store.max_length > 4000


def test_experiments_with_the_same_data_store_it_once(workspace):
    workspace.write_params(faster={"train": {"lr": 0.5}}, shorter={"data": {"max_length": 40}})
    tiny, faster, shorter = (prepare(workspace, name) for name in ("tiny", "faster", "shorter"))
    assert (tiny.tokens / "train/ids.bin").samefile(faster.tokens / "train/ids.bin")
    assert (tiny.rows / "rows.jsonl").samefile(shorter.rows / "rows.jsonl")
    assert TokenStore(shorter.tokens / "train").lengths.max() <= 40


def test_a_pair_whose_prompt_is_a_near_copy_counts_once(workspace, caplog):
    sides = {"chosen": "the same long answer to all", "rejected": "and the same wrong one too"}
    asked = "how long does the rye bread have to rise before it is baked"
    write(workspace.root / "pairs.jsonl", [{"prompt": p} | sides for p in (asked, "a", "b", "c")])
    write(workspace.root / "held.jsonl", [{"prompt": p} | sides for p in (f"{asked} today", "d")])
    data = {"source": "pairs.jsonl", "validation_source": "held.jsonl", "test_size": 0}
    workspace.write_params(tiny={"data": data | {"max_length": 256}})
    with caplog.at_level("INFO", "fournee"):
        prepare(workspace)
    assert "1 of the 2 validation rows nearly copy a training row's prompt" in caplog.text


def test_a_file_edited_during_the_run_is_not_cached_as_the_old_one(workspace):
    with chdir(workspace.root):
        job = workspace.job()
        write(workspace.root / "chats.jsonl", numbered(9))
        with pytest.raises(UserError, match=r"chats\.jsonl changed during the run"):
            download.run(job)
    assert not list(job.layout.shared_data.glob("*/"))


def test_of_data_that_no_run_has_only_what_can_be_resumed_is_kept(workspace):
    def interrupted(folder):
        (folder / "shard").touch()
        raise KeyboardInterrupt

    layout = prepare(workspace)
    for seed in (1, 2):
        with chdir(workspace.root), pytest.raises(KeyboardInterrupt):
            workspace.job(overrides=[f"data.split_seed={seed}"])
            build_once(layout, "download", layout.rows, interrupted)
    delete_unused_data(layout)
    (left,) = layout.shared_data.glob("*/")
    assert (left / "rows/shard").exists()


def test_a_new_model_gets_a_tokenizer_that_is_trained_once(workspace):
    write(workspace.root / "plays.txt", "".join(f"Le pain {n} est au four.\n" for n in range(999)))
    new = ["model.depth=1", "data.source=plays.txt", "tokenizer.vocab_size=300"]
    layout = prepare(workspace, overrides=new)
    trained = (layout.trained_tokenizer / "tokenizer.json").stat()
    prepare(workspace, overrides=[*new, "data.max_length=16"])
    assert (layout.trained_tokenizer / "tokenizer.json").stat().st_ino == trained.st_ino

    used, (document,) = load_tokenizer(layout.tokenizer), TokenStore(layout.tokens / "train")
    assert len(used) == 300
    assert used.decode(document.ids) == next(read_rows(layout.rows, "train")).text + used.eos_token


@pytest.mark.slow
def test_killed_stages_go_on_from_their_last_shard_without_torch(workspace):
    write(workspace.root / "chats.jsonl", numbered(1000))
    with chdir(workspace.root):
        layout = workspace.job().layout
    for stage in ("download", "tokenize"):
        killed = workspace.run("python", "-c", KILLED, stage, "tiny", check=False)
        assert killed.returncode == -signal.SIGKILL
        again = workspace.run("python", "-X", "importtime", "-m", "fournee.tasks", stage, "tiny")
        assert "Resuming after" in again.stderr
        assert " torch._C\n" not in again.stderr
    resumed = TokenStore(layout.tokens / "train").digest

    unbroken = prepare(workspace, overrides=["data.on_bad_row=skip"])  # so that nothing is reused
    assert TokenStore(unbroken.tokens / "train").digest == resumed


@pytest.mark.slow
def test_a_hub_data_set_is_pinned_and_only_the_shards_needed_are_fetched(workspace):
    old = {
        "README.md": CARD.encode(),
        **{f"fr/train-{n}.parquet": parquet(numbered(20, f"shard{n}")) for n in range(3)},
        "fr/extra-0.parquet": parquet(numbered(4, "extra")),
        "en/train.parquet": parquet(numbered(5, "english")),
    }
    commits = {"a" * 40: old, "b" * 40: old | {"fr/train-0.parquet": parquet(numbered(1))}}
    french = {"source": REPO, "subset": "fr", "revision": "v1"}
    data = french | {"limit": {"rows": 30}, "validation_source": french | {"split": "extra"}}
    workspace.write_params(tiny={"data": data}, vague={"data": {"subset": None}})

    def stage(*arguments, **options):
        return workspace.run("python", "-m", "fournee.tasks", *arguments, **options)

    with serving_dataset(commits, {"main": "b" * 40, "v1": "a" * 40}) as hub:
        workspace.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(workspace.root / "hf")}
        stage("settings", "tiny")
        hub.refs["v1"] = "b" * 40
        stage("download", "tiny")
        stage("settings", "vague")
        refusal = stage("download", "vague", check=False).stderr
    summary = read_summary(workspace.layout().rows)
    assert [(s.revision, s.rows) for s in summary.sources] == [("a" * 40, 30), ("a" * 40, 4)]
    assert hub.fetched == set(old) - {"fr/train-2.parquet", "en/train.parquet"}
    assert all(word in refusal for word in ("data.subset", "'fr'", "'en'"))
    assert "Traceback" not in refusal


@pytest.mark.slow
def test_an_s3_source_is_streamed_and_follows_its_content(workspace, tmp_path):
    with running_s3(tmp_path / "s3") as server:
        url, bucket = server.new_bucket(), server.files()
        bucket.pipe(f"{url}/a.jsonl.gz", gzip.compress(as_jsonl(numbered(5)).encode()))
        bucket.pipe(f"{url}/b.parquet", parquet(numbered(7, "other")))

        def records(source):
            return read_summary(
                prepare(workspace, overrides=[f"data.source={source}"]).rows
            ).records

        assert [records(url + end) for end in ("", "/", "/*.gz", "/b.parquet")] == [12, 12, 5, 7]
        bucket.pipe(f"{url}/b.parquet", parquet(numbered(9, "other")))
        assert records(url) == 14
        with pytest.raises(UserError, match="no such bucket or object"):
            records(f"{url}/missing.jsonl")


CALL = assistant("", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {}}}])
RESULT = {"role": "tool", "content": "3"}


@pytest.mark.parametrize(
    ("most", "last", "warnings"),
    [
        ([CALL], [CALL], 1),
        ([CALL], [assistant("No call")], 1),
        ([CALL], [CALL, RESULT, CALL], 1),
        ([CALL], [CALL, RESULT, assistant("Trois")], 0),
        ([assistant("No call")], [assistant("No call")], 0),
    ],
    ids=["calls", "an answer with no result", "a call after a result", "one answer", "no tools"],
)
def test_calls_with_no_answer_from_a_result_are_warned_of(workspace, caplog, most, last, warnings):
    rows = [{"messages": [user(f"sel {n}"), *rest]} for n, rest in enumerate([*[most] * 9, last])]
    source = write(workspace.root / "calls.jsonl", rows)
    whole = [f"data.source={source}", "data.test_size=0", "data.validation_size=0"]
    with chdir(workspace.root):
        download.run(workspace.job("tiny", whole))
    assert caplog.text.count("none answers from a tool's result") == warnings
