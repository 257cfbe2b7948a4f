"""The first stage: check an experiment, find its run, and write each later stage's identity."""

import logging
from collections.abc import Sequence

from ...training.errors import TransientError
from ..config.params import Params
from ..runs import storage
from ..runs.mirror import warn_or_stop
from ..runs.reuse import former_names, take_over_renamed_run
from ..workspace.identity.resolution import Resolution, remember, resolve
from ..workspace.layout import Layout
from ..workspace.migrations.known_faults import faults_notice
from ..workspace.migrations.unrecorded_runs import adopt_local_run
from ..workspace.results.dvc_repo import overrule_dvcignore
from ..workspace.results.outputs import Outputs
from ..workspace.root import upgrade_workspace
from .origin import build_origin

log = logging.getLogger(__name__)


def run(layout: Layout) -> None:
    """As `dvc repro` runs it."""
    upgrade_workspace(layout.root)
    if parent := prepare(layout).parent:
        build_origin(layout, parent)


def prepare(layout: Layout, overrides: Sequence[str] = ()) -> Resolution:
    def resolved() -> Resolution:
        return resolve(layout.root, Params.read(layout.root), layout.name, list(overrides))

    resolution = resolved()
    if adopt_local_run([layout, *former_names(layout)], resolution):
        resolution = resolved()
    if url := resolution.settings.storage:
        try:
            storage.pull_index(layout, url)
            if storage.find_legacy_run(layout, resolution := resolved()):
                resolution = resolved()
            storage.check_access(layout, resolution)
        except TransientError as error:
            warn_or_stop(error, storage.has_trained(layout))
    remember(layout.root, resolution)
    switch_to(layout, resolution)
    return resolution


def switch_to(layout: Layout, resolution: Resolution) -> None:
    """Make these the experiment's settings, once all that it has made so far is safe."""
    Outputs(layout).secure()
    resolution.write(layout)
    take_over_renamed_run(layout, resolution.run.fingerprint)
    overrule_dvcignore(layout)
    if notice := faults_notice(layout):
        log.warning("%s", notice)
