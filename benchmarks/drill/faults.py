"""Faults other than kills. Each starts from a copy of a run, taken in training.

Each returns the digest of the final weights, and a note on what happened.
"""

import os
import random
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from fournee.training.errors import NotStoredError
from fournee.training.loop.journal import read_journal
from tests import containers

from .scene import NAME, QUICK, STEPS, DrillFailure, Scene

UNTIL_TRAINED = ("--until", "train")


def midway(scene: Scene) -> Path:
    return scene.folder / "midway"


def copy_midway(scene: Scene, stage: psutil.Process) -> None:
    """The workspace as a power cut would leave it now. The run itself goes on."""
    stage.suspend()
    try:
        scene.wait_for(lambda: stage.status() == psutil.STATUS_STOPPED)
        shutil.copytree(scene.root, midway(scene))
    finally:
        stage.resume()


def harm_checkpoint(scene: Scene, file: str, harm: str, seed: int) -> tuple[str, str]:
    """With no storage, since the mirror would mend the file."""
    scene.new_machine(scene.folder / "work", None, copy_of=midway(scene))
    newest = scene.checkpoints()[-1]
    content = bytearray((newest / file).read_bytes())
    # In the manifest, short of the last brace: white space there harms nothing.
    at = random.Random(f"{seed} {file} {harm}").randrange(len(content) - 2)
    (newest / file).unlink()
    if harm == "truncate":
        (newest / file).write_bytes(content[:at])
    elif harm == "flip a bit of":
        content[at] ^= 1
        (newest / file).write_bytes(content)
    # The stage alone, which halves the cost: nothing else reads a checkpoint.
    for stage in ("settings", "train"):
        ran = scene.workspace.run("python", "-m", "fournee.tasks", stage, NAME, check=False)
        scene.log.write_text(ran.stderr)
    _expect(scene, f"{newest.name} is damaged")
    _expect(scene, "Exported step")
    return scene.digest(), "named and passed over"


def fill_disk(scene: Scene, moment: str) -> tuple[str, str]:
    """The disk stays full until the pipeline has given up. Then the same command is given."""
    with _small_disk(scene.folder / "disk") as disk:
        source = None if moment == "tokenize" else midway(scene)
        scene.new_machine(scene.folder / "disk" / "work", None, copy_of=source)
        saved = scene.saved_step()
        scene.start(*UNTIL_TRAINED)
        for condition in _disk_moments(scene, saved)[moment]:
            scene.wait_for(condition, QUICK)
        _fill(disk)
        if scene.end() == 0:
            raise DrillFailure("The disk filled too late to be noticed.")
        said = scene.log.read_text()
        if "Traceback" in said or "Trying again" in said or "Free some" not in said:
            raise DrillFailure(f"A full disk should give one clear error:\n{said[-3000:]}")
        (disk / "ballast").unlink()
        return scene.finish(*UNTIL_TRAINED), "one clear error, and the same command went on"


def lose_s3(scene: Scene, how: str) -> tuple[str, str]:
    """Training ends in the outage. Afterwards a new machine must get the model without training."""
    label = f"outage-{how}"
    scene.new_machine(scene.folder / "work", label, copy_of=midway(scene))
    saved = scene.saved_step()
    scene.start(*UNTIL_TRAINED)
    scene.wait_for(lambda: scene.saved_step() > saved)
    scene.s3.freeze() if how == "freeze" else scene.s3.stop()
    if (status := scene.end()) != NotStoredError.exit_code:
        raise DrillFailure(f"The run ended with {status}, though S3 lacks its work.")
    digest = scene.digest()
    scene.s3.start()
    scene.finish(*UNTIL_TRAINED)
    if not scene.s3.files().glob(f"drill/{label}/checkpoints/*/*/step-{STEPS}/checkpoint.json"):
        raise DrillFailure("The mirror did not catch up.")
    scene.new_machine(scene.folder / "other", label)
    if scene.finish(*UNTIL_TRAINED) != digest:
        raise DrillFailure("A new machine got other weights.")
    _expect(scene, "train: cached")
    return digest, "training went on and exited with 74; the mirror caught up; a new machine pulled"


def restart_prefect(scene: Scene) -> tuple[str, str]:
    scene.new_machine(scene.folder / "work", None, copy_of=midway(scene))
    saved = scene.saved_step()
    scene.start(*UNTIL_TRAINED)
    scene.wait_for(lambda: scene.saved_step() > saved)
    scene.prefect.kill()
    scene.prefect.start()
    return scene.finish(), "the same run went on to its end"


def stop_container(scene: Scene, where: str) -> tuple[str, str]:
    """Prefect starts the run, and the container gets its SIGTERM. Only the stop itself can save."""
    label = f"stopped-{where.split()[-1]}"
    scene.new_machine(scene.folder / "work", label, copy_of=midway(scene))
    workspace, url, saved = scene.workspace, scene.prefect.url, scene.saved_step()
    workspace.env["FOURNEE_WARM_SOCKET"] = ""  # its stages must be inside the container
    containers.register(workspace, url)
    changes = ["checkpoint.every=1000"]
    state = "PENDING" if where == "a pod" else "SCHEDULED"
    run = containers.new_run(url, state, experiment=NAME, until="train", overrides=changes)
    with scene.log.open("w") as log:
        streams = {"stdout": log, "stderr": log}
        with (
            containers.pod(workspace, run, **streams)
            if where == "a pod"
            else containers.container(workspace, *containers.WORKER, **streams)
        ) as first:
            scene.process = first
            scene.wait_for(lambda: _steps_done(scene) > saved + 4, QUICK)
    scene.process = None
    step, state = scene.saved_step(), containers.state_of(url, run)
    containers.ask(url, f"flow_runs/{run}/set_state", state={"type": "CANCELLED"})
    if not saved + 4 < step < STEPS or step != _steps_done(scene):
        raise DrillFailure(f"The stop saved nothing:\n{scene.log.read_text()[-3000:]}")
    scene.new_machine(scene.folder / "other", label)
    digest = scene.finish(*UNTIL_TRAINED)
    _expect(scene, f"step-{step}")
    return digest, f"saved at step {step} and {state}; a new machine went on from there"


def _steps_done(scene: Scene) -> int:
    journals = map(read_journal, scene.layout.checkpoints.glob("[!.]*/"))
    return max((len(history.steps) for history in journals), default=0)


def _disk_moments(scene: Scene, saved: int) -> dict[str, list[Callable[[], object]]]:
    def stage() -> str | None:
        return (scene.stage() or (None,))[0]

    return {
        "tokenize": [lambda: stage() == "tokenize"],
        "a save": [lambda: scene.saved_step() > saved, scene.is_saving],
        "the export": [lambda: scene.saved_step() == STEPS],
    }


@contextmanager
def _small_disk(path: Path) -> Iterator[Path]:
    path.mkdir(exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", path]
    if subprocess.run(command, check=False).returncode:
        raise DrillFailure("A disk to fill could not be mounted. The full drill needs root.")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def _fill(disk: Path) -> None:
    with (disk / "ballast").open("wb") as ballast:
        size = 0
        while free := shutil.disk_usage(disk).free:
            try:
                os.posix_fallocate(ballast.fileno(), size, free // 2 or free)
                size += free // 2 or free
            except OSError:  # the pipeline took some meanwhile
                continue


def _expect(scene: Scene, words: str) -> None:
    if words not in (said := scene.log.read_text()):
        raise DrillFailure(f"The pipeline never said {words!r}:\n{said[-3000:]}")
