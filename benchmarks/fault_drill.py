"""The fault drill: whatever befalls the pipeline, it must end with the weights of an unbroken run.

    python -m benchmarks.fault_drill FOLDER [--seed 0] [--part PART] [--runs 4] [--minutes M]

PART is kills, faults (all but the kills), all, or short: four kills and one damaged file. S3
answers one request in ten with a 500. The drill needs `minio` on PATH, and the faults need root
for a disk to fill. It stops at the first broken promise, and leaves that workspace in FOLDER. With
--minutes it pauses after about that long; the same command goes on.
"""

import argparse
import hashlib
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from fournee.tasks.warm import warm_process
from fournee.training.disk.stored import Record, StoredRecord
from fournee.training.network.telemetry import turn_telemetry_off
from tests.hub_server import running_hub
from tests.loopback import serving
from tests.s3_server import FlakyProxy, S3Server, one_in_ten

from .drill import faults, kills
from .drill.scene import BUCKET, REPO, STEPS, DrillFailure, PrefectServer, Scene

PARTS = ("all", "kills", "faults", "short")
HARMS = ("remove", "truncate", "flip a bit of")


class Outcome(Record):
    fault: str
    note: str = ""
    stage: str = ""  # for a kill
    victim: str = ""


class DrillState(StoredRecord):
    """drill.json: how far the drill has come."""

    seed: int
    part: str
    runs: int  # of the whole pipeline, to be killed
    weights: str = ""  # the digest of the unbroken run's
    files: list[str] = []  # of one checkpoint
    cpu_seconds: dict[str, float] = {}  # of each stage
    outcomes: list[Outcome] = []
    run: int = 0  # the run that is being killed
    started: bool = False  # whether it has a workspace


class Drill:
    def __init__(self, scene: Scene, state: DrillState) -> None:
        self.scene, self.state = scene, state

    def cases(self) -> Iterator[Callable[[], Outcome]]:
        """In an order that the seed alone decides, so that a count says where to go on."""
        seed, part = self.state.seed, self.state.part
        yield self._run_unbroken
        draw = random.Random(seed)
        runs = {"short": [kills.SHORT_RUN], "faults": []}
        for moments in runs.get(part, [kills.FULL_RUN] * self.state.runs):
            for kill in kills.plan_run(draw, moments):
                yield partial(self._kill, kill)
            yield self._finish_killed_run
        if part == "kills":
            return
        harms = [(file, harm) for file in self.state.files for harm in HARMS]
        for file, harm in [draw.choice(harms)] if part == "short" else harms:
            yield partial(self._suffer, f"{harm} {file}", faults.harm_checkpoint, file, harm, seed)
        if part == "short":
            return
        for moment in ("tokenize", "a save", "the export"):
            yield partial(self._suffer, f"fill the disk in {moment}", faults.fill_disk, moment)
        for how in ("stop", "freeze"):
            yield partial(self._suffer, f"{how} S3", faults.lose_s3, how)
        yield partial(self._suffer, "restart the Prefect server", faults.restart_prefect)
        for where in ("a pod", "compose's worker"):
            yield partial(self._suffer, f"SIGTERM to {where}", faults.stop_container, where)

    @property
    def is_publishing(self) -> bool:
        return self.state.started and any(o.stage == "push" for o in self.state.outcomes[-1:])

    def note(self, **changes: object) -> None:
        self.state = self.state.model_copy(update=changes)
        self.state.write(self.scene.folder / "drill.json")

    def _run_unbroken(self) -> Outcome:
        """Also leaves the copy that the later faults start from."""
        scene, seconds = self.scene, dict[str, float]()
        shutil.rmtree(midway := faults.midway(scene), ignore_errors=True)

        def measure() -> None:
            if now := scene.stage():
                with suppress(psutil.Error):
                    seconds[now[0]] = sum(scene.at_work(now[1]).cpu_times()[:2])
                if not midway.exists() and scene.saved_step() >= STEPS * 2 // 3:
                    faults.copy_midway(scene, scene.at_work(now[1]))

        scene.new_machine(scene.folder / "work", f"unbroken-{self.state.run}")
        self.note(run=self.state.run + 1)
        # Only the hundred kills need to know how long the later stages take.
        scene.start(*() if self.state.part in ("all", "kills") else faults.UNTIL_TRAINED)
        scene.wait_for(measure, pause=0.05)
        weights = scene.finish()
        files = sorted(path.name for path in scene.checkpoints()[-1].iterdir())
        self.note(weights=weights, files=files, cpu_seconds=seconds)
        return Outcome(fault="none", note=f"weights {weights[:12]}")

    def _kill(self, kill: kills.Kill) -> Outcome:
        while True:
            self._enter_killed_run()
            if hit := kills.strike(self.scene, kill, self._label, self.state.cpu_seconds):
                return Outcome(fault="kill -9", stage=hit[0], note=hit[1], victim=hit[2])
            self._finish_killed_run()  # it got away, so this kill takes a new run

    def _finish_killed_run(self) -> Outcome:
        self._enter_killed_run()
        self._check(self.scene.finish())
        published = self.scene.hub.repos[REPO].files["model.safetensors"]
        self._check(hashlib.sha256(published).hexdigest())
        self.note(run=self.state.run + 1, started=False)
        return Outcome(fault="the kills above", note="same weights, here and on the Hub")

    def _suffer(self, title: str, fault: Callable[..., tuple[str, str]], *how: object) -> Outcome:
        weights, note = fault(self.scene, *how)
        self._check(weights)
        return Outcome(fault=title, note=f"same weights; {note}")

    @property
    def _label(self) -> str:
        return f"killed-{self.state.run}"

    def _enter_killed_run(self) -> None:
        self.scene.root = self.scene.folder / "work"
        if not self.state.started:
            self.scene.new_machine(self.scene.root, self._label)
            self.scene.hub.repos.clear()
            self.scene.hub.blobs.clear()
            self.note(started=True)

    def _check(self, weights: str) -> None:
        if weights != self.state.weights:
            raise DrillFailure(f"The weights in {self.scene.root} differ from the unbroken run's.")


@contextmanager
def staged(folder: Path, seed: int) -> Iterator[Scene]:
    with ExitStack() as stack:
        s3, prefect = S3Server(folder / "s3"), PrefectServer(folder / "prefect")
        (s3.folder / "data" / BUCKET).mkdir(parents=True, exist_ok=True)
        proxy = stack.enter_context(serving(FlakyProxy(s3, one_in_ten(seed))))
        scene = Scene(folder, s3, proxy, stack.enter_context(running_hub()), prefect)
        os.environ |= scene.workspace.env  # some of it is read as the warm process imports
        stack.enter_context(warm_process())  # one for all runs, which saves each of them seconds
        for stop in (s3.stop, prefect.kill, scene.kill):
            stack.callback(stop)
        s3.start()
        prefect.start()
        yield scene


def summarise(state: DrillState) -> str:
    killed = [outcome for outcome in state.outcomes if outcome.stage]
    lines = [f"{len(killed)} kills, seed {state.seed}"]
    groupings = {"stage": "stage", "moment": "note", "victim": "victim"} if killed else {}
    for title, key in groupings.items():
        counts = Counter(getattr(outcome, key) for outcome in killed)
        lines.append(f"  by {title}: " + ", ".join(f"{k} {n}" for k, n in counts.items()))
    lines += [f"{o.fault}: {o.note}" for o in state.outcomes if not o.stage]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", choices=PARTS, default="all")
    parser.add_argument("--runs", type=int, default=4)
    parser.add_argument("--minutes", type=float, default=float("inf"))
    given = parser.parse_args()
    folder, deadline = given.folder.resolve(), time.monotonic() + 60 * given.minutes
    state = DrillState(seed=given.seed, part=given.part, runs=given.runs)
    if (folder / "drill.json").exists():
        state = DrillState.read(folder / "drill.json")
    elif folder.exists() and any(folder.iterdir()):
        parser.error(f"{folder} holds other files, and the drill deletes as it goes.")
    if (state.seed, state.part, state.runs) != (given.seed, given.part, given.runs):
        parser.error(f"{folder} holds another drill. Name a new folder.")
    state.write(folder / "drill.json")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are stopped too
    turn_telemetry_off()
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HOME": str(folder / "huggingface")}
    with staged(folder, given.seed) as scene:
        drill = Drill(scene, state)
        for number, case in enumerate(drill.cases()):
            if number < len(state.outcomes):
                continue
            # The stand-in Hub forgets at a pause, so a run that has reached it goes to its end.
            if time.monotonic() > deadline and not drill.is_publishing:
                print("Paused. The same command goes on.")
                return 3
            try:
                outcome = case()
            except DrillFailure as failure:
                print(f"Case {number} failed. {failure}")
                return 1
            drill.note(outcomes=[*drill.state.outcomes, outcome])
            print(number, outcome.fault, outcome.stage, outcome.note, outcome.victim, flush=True)
    print(summarise(drill.state))
    failed, passed = len(scene.proxy.failed), len(scene.proxy.passed)
    print(f"S3 answered {failed} of {failed + passed} requests with a 500.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
