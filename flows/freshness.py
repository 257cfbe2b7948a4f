"""Whether a launch has any work to do. Finding out needs no Prefect."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fournee.training.system.locks import file_lock

from ..tasks.workspace.layout import Layout
from ..tasks.workspace.outputs import Outputs, link_adapter
from ..tasks.workspace.request import Request, read_request
from ..tasks.workspace.table import stages_until
from .dvc.repro import Staleness


@contextmanager
def taking_turns(layout: Layout) -> Iterator[None]:
    with file_lock(layout.lock("run"), f"Waiting for another run of {layout.name} to end."):
        yield


def is_up_to_date(request: Request, stages: Sequence[str]) -> bool:
    """Whether DVC would run none of `stages`, and none that an ancestor's export needs."""
    with Staleness(request.layout.root) as staleness:
        return _is_fresh(request, stages, staleness)


def _is_fresh(request: Request, stages: Sequence[str], staleness: Staleness) -> bool:
    layout, resolution = request.layout, request.resolution
    with taking_turns(layout):
        origin = ["origin"] if resolution.parent else []
        if resolution.changed_stages(layout) or staleness.of(layout.name, [*origin, *stages]):
            return False
        if not all(map(Outputs(layout).is_intact, stages)):  # DVC goes by sizes and times
            return False
        resolution.write(layout)  # settings that change no result may still differ
        link_adapter(layout)
    if not resolution.parent:
        return True
    parent = read_request(layout.root, resolution.parent)
    return _is_fresh(parent, stages_until("train"), staleness)
