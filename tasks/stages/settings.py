"""The first stage: check an experiment, and write the identity of each later stage."""

import json
import os

from ..config.params import Params
from ..workspace.layout import Layout
from ..workspace.outputs import Outputs
from ..workspace.resolution import remember, resolve
from ..workspace.table import FLOW_VARIABLE, OVERRIDES_VARIABLE
from .origin import build_origin


def run(layout: Layout) -> None:
    overrides = json.loads(os.environ.get(OVERRIDES_VARIABLE, "[]"))
    resolution = resolve(layout.root, Params.read(layout.root), layout.name, overrides)
    remember(layout.root, resolution)
    resolution.write(layout)
    Outputs(layout).make_safe_for_dvc()
    if resolution.parent and FLOW_VARIABLE not in os.environ:
        build_origin(layout, resolution.parent)
