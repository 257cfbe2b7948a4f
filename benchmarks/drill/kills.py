"""kill -9 at seeded moments, many in each run of the pipeline."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fournee.tasks.workspace.table import STAGES

from .scene import BUCKET, QUICK, Scene, has_ended

ORDER = list(STAGES)

# The moments of each stage that one run is killed at. Of a pair, the seed takes one.
_AFTER = "committing|storing"
FULL_RUN = {
    "download": ["anywhere|writing", _AFTER],
    "tokenizer": ["anywhere|writing", _AFTER],
    "tokenize": ["anywhere|writing", _AFTER],
    "dry_run": ["anywhere|stepping", "saving", "mirroring|writing"],
    "train": [*["stepping", "saving", "mirroring"] * 2, "anywhere", "writing", _AFTER],
    "evaluate": ["anywhere", "writing|committing"],
    "generate": ["anywhere|committing"],
    "export": ["anywhere"],
    "report": ["anywhere|writing"],
    "push": ["anywhere", "publishing"],
}
SHORT_RUN = {"download": ["committing"], "train": ["saving", "mirroring"], "push": ["publishing"]}


@dataclass(frozen=True)
class Kill:
    stage: str
    moment: str
    victim: str  # "stage", "tree", or "machine": the tree, and then its disk is lost
    chance: float  # from 0 to 1: how far into the moment


def plan_run(draw: random.Random, moments: dict[str, list[str]]) -> Iterator[Kill]:
    for stage in ORDER:
        for choice in moments.get(stage, []):
            moment = draw.choice(choice.split("|"))
            weights = (0, 2, 1) if moment in _AFTER else (7, 2, 1)
            victim = draw.choices(("stage", "tree", "machine"), weights)[0]
            yield Kill(stage, moment, victim, draw.random())


def strike(
    scene: Scene, kill: Kill, label: str, cpu_seconds: dict[str, float]
) -> tuple[str, str, str] | None:
    """Returns the stage, moment and victim really hit, or None if the pipeline ended first."""
    scene.start()

    def arrived() -> tuple[str, psutil.Process] | None:
        now = scene.stage()
        return now if now and ORDER.index(now[0]) >= ORDER.index(kill.stage) else None

    while not (found := arrived()):
        if not scene.wait_for(arrived, pause=0.05):
            return None
    stage, process = found
    moment = kill.moment if stage == kill.stage else "anywhere"
    target = _Target(scene, stage, process, label)
    target.await_moment(moment, kill.chance, cpu_seconds.get(stage, 0.0))
    if scene.process is None or scene.process.poll() is not None:
        return None
    ended = has_ended(process)
    victim = "tree" if ended and kill.victim == "stage" else kill.victim
    if victim == "stage":
        with suppress(psutil.Error):
            process.kill()
        scene.wait_for(lambda: has_ended(process))
    else:
        scene.kill()
    hit = target.classify(moment, ended)
    if victim == "machine":
        scene.new_machine(scene.root, label)
    return stage, hit, victim


@dataclass(frozen=True)
class _Target:
    scene: Scene
    stage: str
    process: psutil.Process
    label: str

    def await_moment(self, moment: str, chance: float, cpu_seconds: float) -> None:
        scene = self.scene
        saved, requests = scene.saved_step(), len(scene.hub.requests)
        match moment:
            case "anywhere":  # by CPU time, which a busy machine does not stretch
                self._until(lambda: self._cpu_seconds() >= chance * cpu_seconds)
            case "stepping":
                self._until(lambda: scene.saved_step() > saved)
                time.sleep(chance * 0.2)
            case "saving":
                self._until(lambda: scene.saved_step() > saved)
                self._until(scene.is_saving, QUICK)
                time.sleep(chance * 0.01)
            case "mirroring":
                self._until(lambda: scene.saved_step() > saved)
                self._until(self._is_mirroring, QUICK)
            case "writing":
                before = self._outputs()
                self._until(lambda: self._outputs() - before, 3 * QUICK)
            case "publishing":
                self._until(lambda: "PUT" in "".join(scene.hub.requests[requests:]), QUICK)
            case "committing":
                self._until(lambda: False)
                time.sleep(chance * 0.15)
            case "storing":
                before = self._stored()
                self._until(lambda: False)
                scene.wait_for(lambda: self._stored() - before, QUICK)

    def classify(self, moment: str, ended: bool) -> str:
        """What the kill interrupted, going by what it left behind, not by what it was aimed at."""
        if ended:
            return "storing" if moment == "storing" else "committing"
        evidence = {"saving": self.scene.is_saving, "mirroring": self._is_mirroring}
        if moment in evidence:
            return moment if evidence[moment]() else "stepping"
        return moment

    def _until(self, condition: Callable[[], object], pause: float = 0.03) -> None:
        self.scene.wait_for(lambda: has_ended(self.process) or condition(), pause)

    def _cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return sum(self.scene.at_work(self.process).cpu_times()[:2])
        return 0.0

    def _outputs(self) -> set[Path]:
        layout = self.scene.layout
        return {*layout.outputs.glob("*"), *layout.rows.parent.glob("*")}

    @property
    def _objects(self) -> Path:
        """MinIO keeps each object as a folder of that name, which is far cheaper to watch."""
        return self.scene.s3.folder / "data" / BUCKET / self.label

    def _stored(self) -> set[Path]:
        return set(self._objects.glob("dvc/files/md5/*/*"))

    def _is_mirroring(self) -> bool:
        """The newest checkpoint in the bucket has files, and no manifest yet."""
        folders = self._objects.glob("checkpoints/*/*/step-*")
        newest = max(folders, key=lambda path: int(path.name[5:]), default=None)
        return bool(newest and not (newest / "checkpoint.json").exists())
