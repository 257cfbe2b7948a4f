"""`fournee export`: the stages between training and the push, for a model that is finished."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress

from fournee.training.evaluation.generation.results import Generations

from ..tasks.config.params import Params
from ..tasks.stopping import stopping_at_once
from ..tasks.warm import warm_process
from ..tasks.workspace.layout import Layout
from ..tasks.workspace.request import Request, read_request
from ..tasks.workspace.root import enter_workspace
from ..tasks.workspace.table import SHAPE_THE_MODEL, STAGES
from ..training.errors import GateError, UserError
from ..training.exporting.gates import export_gates
from ..training.exporting.llama_cpp import require_llama_cpp
from ..training.exporting.results import Exports
from ..training.models.portable import make_portable, respelled
from .dvc.amend import accept_outputs
from .dvc.repro import Staleness, reproduce
from .finish import finishing, take_part
from .freshness import taking_turns

log = logging.getLogger(__name__)


def export_experiment(name: str, gguf: Sequence[str]) -> Layout:
    overrides = [f"export.gguf={json.dumps(list(gguf))}"] if gguf else []
    with finishing(), stopping_at_once():
        request = read_request(enter_workspace(), name, overrides)
        layout, settings, stages = request.layout, request.resolution.settings, list(STAGES)
        if settings.export.gguf:
            require_llama_cpp()
        take_part(request, ["export"])
        with warm_process(), taking_turns(layout):
            _require_model(request)
            _respell(layout)
            for stage in ["settings", *stages[stages.index("train") + 1 : stages.index("push")]]:
                reproduce(layout, stage, request.overrides)
    exports, generations = Exports.found_in(layout.export), Generations.read(layout.generations)
    gates = export_gates(settings, exports, generations)
    if failures := [f"\n  {g.name}: {g.finding}" for g in gates if g.binds and not g.passed]:
        report = layout.report.relative_to(layout.root)
        raise GateError(f"A file of {name} failed its tests.{''.join(failures)}\nRead {report}.")
    return layout


def _require_model(request: Request) -> None:
    layout = request.layout
    changed = set(request.resolution.changed_stages(layout)) & set(SHAPE_THE_MODEL)
    with Staleness(layout.root) as staleness:
        if changed or staleness.of(layout.name, ["tokenize", "train"]):
            raise UserError(
                f"{layout.name} has no finished model for its present settings, and this command "
                f"never trains. Run `fournee run {layout.name}` first."
            )


def _respell(layout: Layout) -> None:
    """Bring an earlier release's export up to date, unless that would cost a training run."""
    if not respelled(layout.model):
        return
    model = layout.model.relative_to(layout.root)
    if heirs := _heirs(layout):
        log.warning(
            "%s stays as it is, or %s would train again, so transformers 4 and Ollama's importer "
            "misread it. The GGUF files and the push are not affected.",
            *(model, ", ".join(heirs)),
        )
        return
    make_portable(layout.model)
    accept_outputs(layout, "train")
    log.info("%s now means the same to transformers 4 and 5.", model)


def _heirs(layout: Layout) -> list[str]:
    """The experiments that start from this one's model, by its name or by its folder."""
    params, heirs = Params.read(layout.root), []
    for other in params.names:
        with suppress(UserError):
            folder = layout.root / (params.load(other).model.name or "")
            if folder.resolve() == layout.model.resolve():
                heirs.append(other)
        if params.parent_of(other) == layout.name:
            heirs.append(other)
    return heirs
