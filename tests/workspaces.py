"""A tiny workspace, and the real commands run in it."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import yaml

from fournee.flows.sign_in import Login
from fournee.tasks.config.params import Params
from fournee.tasks.workspace.bookkeeping.attempt import last_attempt
from fournee.tasks.workspace.identity.resolution import resolve
from fournee.tasks.workspace.layout import Layout
from fournee.tasks.workspace.resolved import load_job
from fournee.tasks.workspace.root import create_workspace

BIN = Path(sys.executable).parent
TINY = {
    "model": {"name": "model"},
    "data": {"source": "chats.jsonl", "max_length": 64},
    "train": {"steps": 6, "batch_size": 4, "lr": 1e-2},
    "checkpoint": {"every": 2},
    "generate": {"max_new_tokens": 8},
    "tracking": {"trackio": False},
}


@dataclass
class Workspace:
    root: Path
    env: dict = field(default_factory=dict)

    def write_params(self, **experiments):
        """params.yaml with `tiny`, and with these, which extend it unless they say otherwise."""
        tiny = merged(TINY, experiments.pop("tiny", {}))
        others = {name: {"extends": "tiny"} | given for name, given in experiments.items()}
        text = yaml.safe_dump({"experiments": {"tiny": tiny} | others}, allow_unicode=True)
        (self.root / "params.yaml").write_text(text, encoding="utf-8")

    def layout(self, name="tiny"):
        return Layout(self.root, name)

    def job(self, name="tiny", overrides=()):
        """The settings stage in this process, for a test that calls a stage's `run` itself."""
        resolution = resolve(self.root, Params.read(self.root), name, list(overrides))
        resolution.write(self.layout(name))
        return load_job(self.root, name)

    def start(self, program, *arguments, env=None, **options):
        """Start a program of this environment, in a process group of its own."""
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        return subprocess.Popen(
            [BIN / program, *map(str, arguments)],
            cwd=self.root,
            env=os.environ | self.env | (env or {}),
            text=True,
            start_new_session=True,
            **streams | options,
        )

    def run(self, program, *arguments, check=True, timeout=600, **options):
        with ending(self.start(program, *arguments, **options)) as process:
            out, err = process.communicate(timeout=timeout)
        assert not check or process.returncode == 0, out + err
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def fournee(self, *arguments, **options):
        return self.run("fournee", *arguments, **options)

    def dvc(self, *arguments, **options):
        return self.run("dvc", *arguments, **options)

    def weights(self, name="tiny"):
        return (self.layout(name).model / "model.safetensors").read_bytes()

    def read(self, path):
        return json.loads((self.root / path).read_bytes())

    @contextmanager
    def counting_stages(self, name="tiny"):
        """Yields a list that, after the block, names the stages that really ran in it."""
        log = self.layout(name).log
        start, ran = log.stat().st_size if log.exists() else 0, []
        yield ran
        for line in log.read_bytes()[start:].decode().splitlines():
            if line.endswith(": running"):
                ran.append(line.split()[-2].removesuffix(":"))

    def stage_process(self, stage, name="tiny"):
        """The process of a stage that runs in this workspace now, or None."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_stage = process.cmdline()[-3:] == ["fournee.tasks", stage, name]
                if is_stage and Path(process.cwd()) == self.root:
                    return process
        return None

    def is_at(self, stage, name="tiny"):
        attempt = last_attempt(self.layout(name))
        return bool(attempt and attempt.stage == stage and attempt.ending is None)


def make_workspace(root, model_folder, chats_file, **experiments):
    """A workspace whose experiment `tiny` fine-tunes the tiny model on the tiny chats."""
    create_workspace(root)
    shutil.copytree(model_folder, root / "model")
    shutil.copyfile(chats_file, root / "chats.jsonl")
    workspace = Workspace(root.resolve())
    workspace.write_params(**experiments)
    return workspace


def merged(base, changes):
    both = isinstance(base, dict) and isinstance(changes, dict)
    if not both:
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


@contextmanager
def ending(process):
    """Whatever a test does, nothing of this process's group outlives the block."""
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


@contextmanager
def shared_prefect_server():
    """Keep the embedded server up for every `fournee run` inside. Yields its login."""
    script = (
        "import sys; from fournee.flows.server import prefect_server, server_folder\n"
        "with prefect_server(): print(server_folder(), flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        folder = holder.stdout.readline().strip()
        assert folder, "the Prefect server did not start"
        yield Login.read(Path(folder))


def ask(login, path, **body):
    """Call Prefect's API. It answers 503 while SQLite is busy, and its own client tries again."""
    from prefect.client.base import PrefectHttpxSyncClient

    auth = tuple(login.password.split(":"))
    with PrefectHttpxSyncClient(auth=auth, trust_env=False, timeout=60) as client:
        return client.post(f"{login.url}/{path}", json=body).json()
