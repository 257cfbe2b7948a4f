"""Random edits, undos, renames, kills and damaged caches lose nothing and leave nothing stale.

FOURNEE_TEST_SEQUENCES=20 tries that many sequences, and longer ones. A kill is a real SIGKILL, at a
random one of the run's changes to the disk, DVC's included.
"""

import itertools
import logging
import os
import random
import re
import signal
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import pytest
import yaml

from tests.in_process import QUICK, WITNESS, run, steps_trained
from tests.tiny import write_pairs
from tests.workspaces import TINY, Workspace, make_workspace, merged

SEQUENCES = int(os.environ.get("FOURNEE_TEST_SEQUENCES", "0"))
MOVES = ("edit", "undo", "rename", "harmless", "own file")
EDITED_TOGETHER = (["lr", "word", "margin", "beta", "beta"], ["prompt", "bonus"])
CHANGES_TO_DISK = ("os.rename", "os.link", "os.remove", "os.chmod")
CACHES = (
    ".fournee/store/data/*/**/*",
    ".fournee/store/runs/*/*/*/**/*",
    ".fournee/experiments/*/results/*",
    ".fournee/references/*/*.f32",
    ".fournee/answers/**/*.json",
    ".fournee/experiments/*/answers/**/*.json",
    ".fournee/digests.json",
    ".fournee/experiments/*/verified.json",
    ".fournee/experiments/*/code.json",
    ".dvc/cache/files/**/*",
)
OBJECTIVE = """\
import torch
from fournee.training import Loss, Objective
from tuning import BETA

class Mine(Objective):
    learns_from, needs_reference = "pairs", True

    def loss(self, scores):
        reference = torch.stack([torch.from_numpy(pair.reference) for pair in scores.examples])
        chosen, rejected = (scores.sums().view(-1, 2) - reference).T
        return Loss(torch.sigmoid(BETA * (rejected - chosen) + {margin}).sum())
"""
METRIC = "def score(answer, row):\n    from marks import BONUS\n    return len(answer) + BONUS\n"


@dataclass(frozen=True)
class Files:
    """All that decides the outputs."""

    lr: float = 1e-2
    word: str = "Voici"
    prompt: str = "Salut"
    margin: int = 0  # in the objective's own file
    beta: float = 0.1  # in a module that it imports
    bonus: int = 0  # in a module that the metric imports

    @property
    def training(self):
        return self.lr, self.word, self.margin, self.beta


EDITED = Files(3e-3, "Voila", "Bonjour", 1, -0.1, 100)


@dataclass
class User:
    workspace: Workspace
    pairs: str
    dice: random.Random
    name: str = "tiny"
    versions: list = field(default_factory=lambda: [Files()])
    spelt: dict = field(default_factory=dict)
    own_files: list = field(default_factory=list)

    def move(self, move):
        now, root = self.versions[-1], self.workspace.root
        if move == "edit":
            keys = [self.dice.choice(group) for group in EDITED_TOGETHER]
            others = {
                key: EDITED if vars(now)[key] == vars(Files())[key] else Files() for key in keys
            }
            self.versions.append(replace(now, **{key: vars(others[key])[key] for key in keys}))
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
        given = {
            "data": {"source": "pairs.jsonl"},
            "train": {"lr": files.lr, "objective": "objective.py:Mine"} | self.spelt,
            "evaluate": {"metrics": ["metric.py:score"], "rows": 2, "max_new_tokens": 2},
            "generate": {"tests": [files.prompt]},
        }
        settings = merged(merged(TINY, QUICK), given)
        texts = {
            "params.yaml": yaml.safe_dump({"experiments": {self.name: settings}}),
            "pairs.jsonl": self.pairs.replace("Voici", files.word),
            "witness.py": WITNESS,
            "objective.py": OBJECTIVE.format(margin=files.margin),
            "tuning.py": f"BETA = {files.beta}",
            "metric.py": METRIC,
            "marks.py": f"BONUS = {files.bonus}",
        }
        for name, text in texts.items():
            (root / name).write_text(text)

    def damage(self, cache):
        """As a disk would: each file keeps its times."""
        paths = sorted(filter(Path.is_file, self.workspace.root.glob(cache)))
        assert paths or cache.endswith(("digests.json", "verified.json"))  # of older files only
        for path in paths:
            content, status = bytearray(path.read_bytes()), path.stat()
            digits = [found.start() for found in re.finditer(rb"[2-7]", content)]
            if digits and self.dice.random() < 0.7:  # it still parses
                content[self.dice.choice(digits)] ^= 1
            else:
                start = self.dice.randrange(len(content) or 1)
                content[start : start + 1024] = bytes(len(content[start : start + 1024]))
            path.chmod(0o644)
            path.write_bytes(content)
            path.chmod(status.st_mode)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def outputs(self):
        workspace, folder = self.workspace, f"outputs/{self.name}"
        tests, metrics = (workspace.read(f"{folder}/{n}.json") for n in ("generations", "metrics"))
        return workspace.weights(self.name), metrics["loss"], metrics["tasks"], tests["tests"]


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
def clean_run(tmp_path_factory, tiny_model_folder, chats_file):
    """The user of a workspace that has run these files and nothing else."""

    @cache
    def of(files):
        root = tmp_path_factory.mktemp("clean")
        workspace = make_workspace(root, tiny_model_folder, chats_file)
        write_pairs(root / "pairs.jsonl")
        user = User(
            workspace, (root / "pairs.jsonl").read_text(), random.Random(), versions=[files]
        )
        user.save()
        run(workspace, until="generate")
        assert steps_trained(workspace) == [1, 2, 3]
        return user

    return of


@pytest.fixture
def said(tmp_path):
    """What was logged since the last call, by killed runs too."""
    path = tmp_path / "said.log"
    handler = logging.FileHandler(path)
    logging.getLogger("fournee").addHandler(handler)
    with path.open() as file:
        yield file.read
    logging.getLogger("fournee").removeHandler(handler)
    handler.close()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEQUENCES or 1))
def test_any_sequence_ends_as_a_clean_run_would(clean_run, tmp_path, said, caplog, seed):
    first, dice = clean_run(Files()), random.Random(seed)
    subprocess.run(["cp", "-a", first.workspace.root, tmp_path / "copy"], check=True)
    trained = Workspace((tmp_path / "copy").resolve())
    user, finished = User(trained, first.pairs, dice), {Files().training}
    caches, rounds = dice.sample(CACHES, len(CACHES)), 4 if SEQUENCES else 2
    caplog.set_level(logging.INFO)
    assert run(trained, until="generate") == []
    for number in range(rounds):
        name, moves = user.name, dice.sample(MOVES, 3) if number else ["edit"]
        for damaged in caches[number::rounds]:
            user.damage(damaged)
        for move in moves:
            user.move(move)
        files, kills = user.versions[-1], dice.randint(1, 2 if SEQUENCES else 1)
        for _ in range(kills):
            run_until_killed(user, dice.randrange(150))
        run(trained, user.name, "generate")

        steps, log = steps_trained(trained), said()
        assert user.outputs() == clean_run(files).outputs(), moves
        for own in user.own_files:
            assert [path.read_text() for path in trained.root.rglob(own)] == [own]
        if files.training in finished:
            assert steps == [], moves
        else:
            assert len(steps) <= 3 + kills  # a kill can cost the step that was not yet saved
            assert name != user.name or "starts from step 0" in log, moves
        finished.add(files.training)
