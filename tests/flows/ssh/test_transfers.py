"""What goes out and what comes home, through a real sshd, with no job."""

import shutil
import sys
from unittest.mock import patch

import pytest

from fournee.flows.ssh.connection import Connection, Display
from fournee.flows.ssh.fetching import Fetcher
from fournee.flows.ssh.host import Host
from fournee.flows.ssh.installation import Installation
from fournee.flows.ssh.job import SELFTEST_PARTS
from fournee.flows.ssh.session import RemoteOptions, run_on_host
from fournee.tasks.workspace.inputs.hashing import Hasher
from fournee.tasks.workspace.layout import Layout
from fournee.tasks.workspace.request import read_request
from fournee.tasks.workspace.results.store import StageResult, Store
from fournee.training.checkpoints import folder as disk
from fournee.training.disk.digests import file_digest
from fournee.training.errors import UserError
from fournee.training.selftest.checks import CHECKS
from tests.in_process import QUICK, WITNESS, executor, run
from tests.ssh_server import needs_sshd
from tests.workspaces import Workspace, make_workspace

pytestmark = [needs_sshd, pytest.mark.slow]
FOLDER, RUN = "my runs; $(touch x) é", "0123456789ab"


def connect(folder=FOLDER):
    installation = Installation.current([], sys.executable)
    return Connection.open(Host.parse(f"gpu:{folder}"), installation, "tiny", Display(), True)


def save_checkpoint(layout, step, best=None):
    (temporary := disk.temporary_path(layout.checkpoints / RUN, step)).mkdir(parents=True)
    (temporary / "weights").write_text(f"weights of {step}")
    files = {"weights": disk.FileEntry.of(temporary / "weights")}
    return disk.commit(temporary.parent, disk.Manifest(step=step, best_step=best, files=files))


def steps(layout):
    return [disk.step_of(path) for path in disk.list_checkpoints(layout.checkpoints / RUN)]


def test_only_what_changed_is_sent_and_a_cut_upload_resumes(tmp_path, gpu):
    files = {name: tmp_path / name for name in ("a", "twin", "b")}
    for name, path in files.items():
        path.write_text("b" * 30 if name == "b" else "a" * 100)
    there, hasher = gpu.home / FOLDER, Hasher(tmp_path / "md5.json", "md5")
    with connect() as connection:
        assert connection.upload(files, hasher) == 130
        assert connection.upload(files, hasher) == 0
        files["b"].write_text("c" * 50)
        (partial := there / ".fournee/incoming/tiny").mkdir()
        (partial / file_digest(files["b"], "md5")).write_text("c" * 20)
        assert connection.upload(files, hasher) == 30
    assert all((there / name).read_text() == path.read_text() for name, path in files.items())
    assert not (gpu.home / "x").exists()
    with pytest.raises(UserError, match="holds other files"), connect("~"):
        pass


def test_nothing_damaged_gets_its_name_at_home(tmp_path, gpu):
    home, there = Layout(tmp_path / "home", "tiny"), Layout(gpu.home / FOLDER, "tiny")
    fetcher = Fetcher(home, RUN, keep=1)
    with connect() as connection:
        for step in (2, 4, 6):
            newest = save_checkpoint(there, step, best=2)
        fetcher.fetch(connection)
        assert steps(home) == [2, 6]

        disk.put_aside(newest)  # a rollback
        fetcher.fetch(connection)
        assert steps(home) == [2, 4]
        assert (home.checkpoints / RUN / "set-aside/step-6").exists()

        (save_checkpoint(there, 8, best=2) / "weights").write_text("weights of 9")
        (model := tmp_path / "model").write_text("model")
        result = StageResult(key=f"{RUN}/train", files={"model": file_digest(model, "md5")})
        Store(there).add(result, {"model": model})
        model.write_text("mode1")
        fetcher.fetch(connection, is_final=True)
        assert (steps(home), len(fetcher.damaged)) == ([2, 4], 2)
        assert not Store(home).find(result.key)

        model.write_text("model")
        fetcher.fetch(connection)
        assert Store(home).retrieve(result.key) == result


def test_the_host_finds_the_same_run_and_gets_nothing_else(
    tmp_path, gpu, tiny_model_folder, chats_file
):
    (data := tmp_path / "data").mkdir()
    for name in ("a.jsonl", "b.jsonl"):
        shutil.copyfile(chats_file, data / name)
    child = {
        "model": {"experiment": "tiny"},
        "data": {"source": "../data/*.jsonl"},
        "evaluate": {"metrics": ["score.py:score"]},
        "generate": {"tests": ["007", "no", "1e3", "2026-01-01"]},
        "finish": {"command": "echo hunter2"},
    }
    tiny = QUICK | {"model": {"name": str(tiny_model_folder)}}
    workspace = make_workspace(
        tmp_path / "w", tiny_model_folder, chats_file, tiny=tiny, child=child
    )
    code = {"score.py": "from rules import score", "rules.py": "def score(answer, row): return 1"}
    for name, text in (code | {"witness.py": WITNESS, "diary.txt": "hunter2"}).items():
        (workspace.root / name).write_text(text)
    options = RemoteOptions(Host.parse("gpu"), detach=True, python=sys.executable)
    call, there = Connection.call, gpu.home / "fournee/w"

    def send_and_compare():
        def without_start(self, method, **arguments):
            return None if method == "start" else call(self, method, **arguments)

        with executor(workspace) as (execute, _), patch.object(Connection, "call", without_start):
            run_on_host("child", options, execute=execute)
            at_home = read_request(workspace.root, "child").resolution
        with executor(Workspace(there)):
            assert run(Workspace(there), "tiny", until="train") == []
            found = read_request(there, "child").resolution
        assert (found.identities, found.run) == (at_home.identities, at_home.run)

    with pytest.raises(UserError, match="Run tiny first"):
        send_and_compare()
    assert not any(gpu.home.iterdir())
    run(workspace, until="train")
    send_and_compare()
    (data / "b.jsonl").unlink()
    send_and_compare()
    assert not any(b"hunter2" in path.read_bytes() for path in there.rglob("*") if path.is_file())


def test_a_new_machine_gets_every_check_of_the_engine():
    assert list(SELFTEST_PARTS) == list(CHECKS)
