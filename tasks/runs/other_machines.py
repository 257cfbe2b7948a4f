"""What an experiment's `storage` says about a run that this machine knows nothing of."""

import json
from contextlib import suppress

import yaml

from fournee.training.network.bucket import Bucket

from ...training.errors import TransientError, UserError
from ...training.settings.experiment import Experiment
from ..workspace.contents import Contents
from ..workspace.editions import Run
from ..workspace.layout import Layout
from ..workspace.lockfile import Entry, parse
from ..workspace.resolved import Origin
from .mirror import go_on_or_stop


def has_steps_in_bucket(layout: Layout, settings: Experiment, run: Run) -> bool:
    bucket = Bucket.at(str(settings.storage))
    saved = bucket / "checkpoints" / layout.name / run.fingerprint(_origin(layout, settings))
    try:
        bucket.probe()
        has_checkpoint = any(name.startswith("step-") for name in saved.names())
        return has_checkpoint or run.is_among(_results(bucket, layout.name), layout.name)
    except TransientError as error:
        # With other work here, the train stage itself refuses to start over.
        go_on_or_stop(error, layout.model.exists() or any(layout.checkpoints.glob("*/step-*")))
        return False


def _origin(layout: Layout, settings: Experiment) -> Origin:
    """What the origin stage is about to write."""
    if not (parent := settings.model.experiment):
        return Origin()
    with suppress(UserError):
        export = str(Layout(layout.root, parent).model)
        return Origin(parent=parent, content=Contents(layout.root).digest(export))
    return Origin.of(layout)


def _results(bucket: Bucket, name: str) -> list[Entry]:
    """The entries of DVC's run cache that the experiment's inventory lists."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        stages = json.loads(bucket.read(f"experiments/{name}.json") or b"{}")["stages"]
        runs = (file for files in stages.values() for file in files if file.startswith("runs/"))
        entries = (bucket.read(f"dvc/{file}") for file in runs)
        return [Entry.of(parse(entry)) for entry in entries if entry]
    return []
