"""The trackers: Trackio, and Weights & Biases. Each runs in a process of its own.

To add one, write a class with the methods of `Tracker`, enter it in `TRACKERS`, and give
`TrackingSettings` a switch of the same name.
"""

import os
from collections.abc import Callable
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, Protocol

from ..disk.files import write_atomically
from .messages import Alert, CheckpointSaved, Destination, Point

_COLUMNS = ["prompt", "answer"]


class Tracker(Protocol):
    """One run on a dashboard. It is given each point and each alert only once."""

    def last_step(self) -> int:
        """The last step that it shows of this run, or -1."""
        ...

    def log_point(self, point: Point) -> None: ...

    def alert(self, alert: Alert) -> None: ...

    def log_checkpoint(self, saved: CheckpointSaved) -> None: ...

    def finish(self) -> None: ...


class _LastStepFile:
    """Records the last logged step, for a tracker that cannot be queried for it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> int:
        return int(self._path.read_text()) if self._path.exists() else -1

    def write(self, step: int) -> None:
        write_atomically(self._path, str(step))


class Trackio:
    def __init__(self, destination: Destination) -> None:
        tracking = destination.tracking
        if not tracking.space:
            os.environ["HF_HUB_OFFLINE"] = "1"  # or, given a token, it asks the Hub who we are
            os.environ.pop("TRACKIO_SPACE_ID", None)
        os.environ.setdefault("TRACKIO_RECORD_PROVENANCE", "0")  # it would upload uncommitted diffs
        import trackio
        from trackio.utils import get_storage_mode

        self._client = trackio
        self._artifact = destination.run
        self._run = trackio.init(
            project=tracking.project,
            name=destination.run,
            group=destination.experiment,
            config=destination.config,
            resume="allow",
            space_id=tracking.space,
            private=True,
            embed=False,
            auto_log_cpu=tracking.system,
            auto_log_gpu=None if tracking.system else False,
        )
        self._last_step_file = None
        # On NFS, where SQLite is unsafe, Trackio leaves files for its dashboard to read later.
        # Until then it does not know the run, and would begin a second one.
        if not tracking.space and get_storage_mode() == "jsonl":
            self._last_step_file = _LastStepFile(
                destination.folder / f"trackio-{destination.id}.step"
            )
            if self._logged_step() < 0:
                self._run.id = destination.id
        if tracking.system:  # its own first sample comes after 10 s, which a short run never sees
            trackio.log_cpu(self._run)

    def last_step(self) -> int:
        return max(self._logged_step(), self._last_step_file.read() if self._last_step_file else -1)

    def _logged_step(self) -> int:
        # Private, but the only place that knows it for a Space too. The test of a resume needs it.
        return self._run._next_step - 1

    def log_point(self, point: Point) -> None:
        self._run.log(_row(point, self._client), step=point.step)
        if self._last_step_file:
            self._last_step_file.write(point.step)

    def alert(self, alert: Alert) -> None:
        level = self._client.AlertLevel("warn" if alert.level == "warning" else alert.level)
        self._run.alert(alert.title, alert.text, level, step=alert.step)

    def log_checkpoint(self, saved: CheckpointSaved) -> None:
        self._run.log_artifact(saved.folder, self._artifact, "checkpoint", [f"step-{saved.step}"])

    def finish(self) -> None:
        self._run.finish()


class WeightsAndBiases:
    def __init__(self, destination: Destination) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_INIT_TIMEOUT", "30")  # it takes that long over a deleted run
        import wandb

        tracking = destination.tracking
        offline = tracking.wandb == "offline" or os.environ.get("WANDB_MODE") == "offline"
        in_a_sweep = "WANDB_SWEEP_ID" in os.environ  # its agent names the project and the run
        identity = os.environ.get("WANDB_RUN_ID") or destination.id
        self._client = wandb
        self._artifact = destination.run
        # An offline run cannot resume: each process writes a piece that `wandb sync` adds to it.
        self._last_step_file = (
            _LastStepFile(destination.folder / f"wandb-{identity}.step") if offline else None
        )
        start = partial(
            wandb.init,
            project=None if in_a_sweep else tracking.project,
            name=destination.run,
            group=destination.experiment,
            config=destination.config,
            resume=None if offline else "allow",
            mode="offline" if offline else "online",
            dir=destination.folder,
            settings=wandb.Settings(
                silent=True, console="off", x_disable_stats=not tracking.system, disable_git=True
            ),
        )
        # The id of a run that the user has deleted can never be used again.
        for candidate in chain([identity], (f"{identity}-{number}" for number in count(2))):
            try:
                self._run = start(id=candidate)
                return
            except wandb.Error as error:
                if "previously created and deleted" not in str(error):
                    raise

    def last_step(self) -> int:
        return self._last_step_file.read() if self._last_step_file else self._run.step - 1

    def log_point(self, point: Point) -> None:
        self._run.log(_row(point, self._client), step=point.step, commit=True)
        if self._last_step_file:
            self._last_step_file.write(point.step)

    def alert(self, alert: Alert) -> None:
        level = "WARN" if alert.level == "warning" else alert.level.upper()
        self._run.alert(alert.title[:64], f"Step {alert.step}: {alert.text}", level, 0)

    def log_checkpoint(self, saved: CheckpointSaved) -> None:
        self._run.log_artifact(saved.folder, self._artifact, "checkpoint", [f"step-{saved.step}"])

    def finish(self) -> None:
        self._run.finish()


TRACKERS: dict[str, Callable[[Destination], Tracker]] = {
    "trackio": Trackio,
    "wandb": WeightsAndBiases,
}


def _row(point: Point, client: Any) -> dict[str, Any]:
    """The two clients spell their tables and histograms alike."""
    row: dict[str, Any] = dict(point.values)
    if point.answers:
        row["generations"] = client.Table(columns=_COLUMNS, data=[*map(list, point.answers)])
    for name, histogram in point.histograms.items():
        row[name] = client.Histogram(np_histogram=(histogram.counts, histogram.edges))
    return row
