"""Records what a release stores, into stored/VERSION/. It needs `minio`.

Run `python -m tests.release.record` once, with the release's own code: the tests are there to show
that later code opens what it wrote. 0.1 is commit 4f16486, 0.2 is commit bc09a75, and 0.3 is the
commit that numbers it, which is the first with `seeing`.
0.3.dev0 is commit f4ca6db, the last before the store: there `tiny` has an earlier run of two steps,
and `short` is the only other experiment.
"""

import io
import multiprocessing
import re
import shutil
import socket
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil

import tests.conftest  # noqa: F401  keeps everything on this machine
from tests.release import programs
from tests.s3_server import running_s3
from tests.tiny import tiny_model, tiny_tokenizer, write_chats, write_pairs
from tests.tiny_vision import save_tiny_vision_model, write_questions
from tests.workspaces import make_workspace, shared_prefect_server, wait_until

STORED = Path(__file__).parent / "stored" / version("fournee").rpartition(".")[0]
SMALLEST = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
TINY = {
    "data": {"source": "pairs.jsonl"},
    "train": {"steps": 8, "callbacks": ["watch.py:Watcher"]},
    "checkpoint": {"every": 4},
}
CHATS, SAMPLED = {"source": "chats.jsonl"}, {"steps": 2, "sampling": {"max_new_tokens": 12}}
OTHERS = {
    "child": {"model": {"name": None, "experiment": "tiny", "lora": {"rank": 2}}, "data": CHATS},
    "taught": {"data": CHATS, "train": SAMPLED | {"teacher": "model"}},
    "seeing": {
        "model": {"name": "vision"},
        "data": {"source": "photos/questions.jsonl"},
        "train": {"steps": 2, "lr": None},
    },
    "rewarded": {"data": CHATS, "train": SAMPLED | {"rewards": ["exact_match"]}},
}


def pack(folder, scratch):
    """Keeps hard links and modes. Leaves out owners, and where `scratch` was."""
    with tarfile.open(STORED / f"{folder.name}.tar.xz", "w:xz") as archive:
        for path in sorted(folder.rglob("*")):
            if "__pycache__" in path.parts:
                continue
            entry = archive.gettarinfo(path, str(path.relative_to(folder)))
            entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
            content = path.read_bytes() if entry.isfile() else b""
            if entry.name == ".dvc/tmp/rwlock":  # its holder must be dead on any machine
                content = re.sub(rb'"pid": \d+', b'"pid": 9999999', content)
                content = content.replace(sys.prefix.encode(), b"/venv")
            if str(scratch).encode() in content:
                assert entry.name.startswith((".fournee/", ".dvc/tmp/")), entry.name
                content = content.replace(str(scratch).encode(), b"/lab")
            for private in (sys.prefix, str(Path.cwd()), f'"{socket.gethostname()}"'):
                assert private.encode() not in content, (entry.name, private)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def new_workspace(root, library, **experiments):
    workspace = make_workspace(root, library / "model", library / "chats.jsonl", **experiments)
    (root / "watch.py").write_text(programs.WATCHER)
    write_pairs(root / "pairs.jsonl")
    return workspace


def record_library(root):
    """A `Trainer` folder that died after step 4, beside the weights of an unbroken run."""
    tiny_model(**SMALLEST | HEADS).save_pretrained(root / "model")
    tiny_tokenizer().save_pretrained(root / "model")
    write_chats(root / "chats.jsonl", rows=60)
    dying = multiprocessing.get_context("fork").Process(
        target=programs.fine_tune, args=(root, programs.Witness(die_at=4))
    )
    dying.start()
    dying.join()
    programs.fine_tune(root, programs.Witness(), "unbroken")
    shutil.rmtree(root / "unbroken")


def record_killed(root, library, bucket, server):
    """Every process dies at once in step 6, when the checkpoint of step 4 is in the bucket."""
    files = server.files()
    files.mkdir("release")
    workspace = new_workspace(root, library, tiny=TINY | {"storage": "s3://release/lab"})
    run, steps = workspace.start("fournee", "run", "tiny", env={"HANG_AT": "6"}), root / "steps.txt"
    wait_until(lambda: steps.exists() and "6" in steps.read_text().split())
    wait_until(lambda: files.glob("release/lab/checkpoints/tiny/*/step-4/checkpoint.json"))
    processes = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
    for process in processes:
        process.suspend()
    for process in processes:
        process.kill()
    run.wait()
    files.get("release/lab", str(bucket), recursive=True)


def main(scratch):
    library, finished, killed, bucket = (
        scratch / name for name in ("library", "finished", "killed", "bucket")
    )
    STORED.mkdir()
    record_library(library)
    pack(library, scratch)
    with shared_prefect_server(), running_s3(scratch / "s3") as server:
        workspace = new_workspace(finished, library, tiny=TINY, **OTHERS)
        save_tiny_vision_model(finished / "vision")
        write_questions(finished / "photos")
        workspace.fournee("run", "tiny")
        workspace.fournee("run", "child", "--set", "train.steps=2", "--name", "short")
        for name in ("taught", "rewarded", "seeing"):
            workspace.fournee("run", name, "--until", "train")
        pack(finished, scratch)
        record_killed(killed, library, bucket, server)
    pack(killed, scratch)
    pack(bucket, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder).resolve())
