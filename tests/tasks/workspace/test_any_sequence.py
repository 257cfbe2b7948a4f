"""Random edits, undos, renames, kills and reruns lose nothing and leave nothing stale.

FOURNEE_TEST_SEQUENCES=20 tries that many sequences, and longer ones. A kill is a real SIGKILL, at a
random one of the run's changes to the disk, DVC's included.
"""

import itertools
import logging
import os
import random
import shutil
import signal
import sys
from dataclasses import dataclass, field, replace

import pytest
import yaml

from tests.in_process import QUICK, WITNESS, run, steps_trained
from tests.workspaces import TINY, Workspace, make_workspace, merged

SEQUENCES = int(os.environ.get("FOURNEE_TEST_SEQUENCES", "0"))
MOVES = ("edit", "undo", "rename", "harmless", "own file")
CHANGES_TO_DISK = ("os.rename", "os.link", "os.remove", "os.chmod")


@dataclass(frozen=True)
class Files:
    """All that decides the outputs."""

    lr: float = 1e-2
    word: str = "Voici"
    prompt: str = "Salut"

    @property
    def training(self):
        return self.lr, self.word


@dataclass
class User:
    workspace: Workspace
    chats: str
    dice: random.Random
    name: str = "tiny"
    versions: list = field(default_factory=lambda: [Files()])
    spelt: dict = field(default_factory=dict)
    own_files: list = field(default_factory=list)

    def move(self, move):
        now, root = self.versions[-1], self.workspace.root
        if move == "edit":
            key = self.dice.choice(["lr", "word", "prompt"])
            other = {"lr": 3e-3, "word": "Voila", "prompt": "Bonjour"}[key]
            value = other if getattr(now, key) != other else getattr(Files(), key)
            self.versions.append(replace(now, **{key: value}))
        elif move == "undo" and len(self.versions) > 1:
            self.versions.pop()
        elif move == "rename":
            self.name = self.dice.choice(sorted({"tiny", "small", "wee"} - {self.name}))
        elif move == "harmless":
            (root / "model/README.md").write_text(str(self.dice.random()))
            self.spelt = {} if self.spelt else {"optimizer": "adamw"}
        elif move == "own file":
            self.own_files.append(f"notes-{len(self.own_files)}.txt")
            folder = self.workspace.layout(self.name).model
            folder.mkdir(parents=True, exist_ok=True)
            (folder / self.own_files[-1]).write_text(self.own_files[-1])
        self.save()

    def save(self):
        files, root = self.versions[-1], self.workspace.root
        given = {"train": {"lr": files.lr} | self.spelt, "generate": {"tests": [files.prompt]}}
        settings = merged(merged(TINY, QUICK), given)
        (root / "params.yaml").write_text(yaml.safe_dump({"experiments": {self.name: settings}}))
        (root / "chats.jsonl").write_text(self.chats.replace("Voici", files.word))

    def outputs(self):
        workspace, folder = self.workspace, f"outputs/{self.name}"
        tests = workspace.read(f"{folder}/generations.json")
        loss = workspace.read(f"{folder}/metrics.json")["loss"]
        return workspace.weights(self.name), loss, tests["tests"]


def run_until_killed(user, changes):
    def count(event, _):
        if event in CHANGES_TO_DISK and next(counter) == changes:
            os.kill(os.getpid(), signal.SIGKILL)

    counter = itertools.count()
    if not (child := os.fork()):
        status = 1
        try:
            sys.addaudithook(count)
            run(user.workspace, user.name, "generate")
            status = 0
        except BaseException:
            logging.exception("The run failed before its kill.")
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)


@pytest.fixture(scope="module")
def clean_outputs(tmp_path_factory, tiny_model_folder, chats_file):
    known = {}

    def of(files):
        if files not in known:
            root = tmp_path_factory.mktemp("clean")
            workspace = make_workspace(root, tiny_model_folder, chats_file)
            (root / "witness.py").write_text(WITNESS)
            user = User(workspace, chats_file.read_text(), random.Random(), versions=[files])
            user.save()
            run(workspace, until="generate")
            known[files] = user.outputs()
            shutil.rmtree(root)
        return known[files]

    return of


@pytest.fixture
def said(tmp_path):
    """What was logged since the last call, by killed runs too."""
    path = tmp_path / "said.log"
    handler = logging.FileHandler(path)
    logging.getLogger().addHandler(handler)
    with path.open() as file:
        yield file.read
    logging.getLogger().removeHandler(handler)
    handler.close()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEQUENCES or 1))
def test_any_sequence_ends_as_a_clean_run_would(trained, chats_file, clean_outputs, said, seed):
    dice = random.Random(seed)
    user = User(trained, chats_file.read_text(), dice)
    finished = {Files().training}
    for _ in range(4 if SEQUENCES else 2):
        name, moves = user.name, dice.sample(MOVES, 3)
        for move in moves:
            user.move(move)
        files, kills = user.versions[-1], dice.randint(1, 2 if SEQUENCES else 1)
        for _ in range(kills):
            run_until_killed(user, dice.randrange(150))
        run(trained, user.name, "generate")

        steps, log = steps_trained(trained), said()
        assert user.outputs() == clean_outputs(files), moves
        for own in user.own_files:
            assert [path.read_text() for path in trained.root.rglob(own)] == [own]
        if files.training in finished:
            assert steps == [], moves
        else:
            assert len(steps) <= 3 + kills  # a kill can cost the step that was not yet saved
            assert name != user.name or "starts from step 0" in log, moves
        finished.add(files.training)
