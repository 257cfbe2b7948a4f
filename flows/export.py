"""`fournee export`: the stages between training and the push, for a model that is finished."""

import json
from collections.abc import Sequence

from ..tasks.stopping import stopping_at_once
from ..tasks.warm import warm_process
from ..tasks.workspace.layout import Layout
from ..tasks.workspace.request import RunRequest, read_request
from ..tasks.workspace.resolved import fingerprint
from ..tasks.workspace.results.outputs import Outputs
from ..tasks.workspace.root import enter_workspace
from ..tasks.workspace.table import SHAPE_THE_MODEL, STAGES
from ..training.errors import GateError, UserError
from ..training.evaluation.generation.results import Generations
from ..training.exporting.gates import export_gates
from ..training.exporting.llama_cpp import require_llama_cpp
from ..training.exporting.results import Exports
from .finish import finishing, register_run
from .stages import Execute, Launch, experiment_lock, in_subprocess, run_stages


def export_experiment(name: str, gguf: Sequence[str], execute: Execute = in_subprocess) -> Layout:
    overrides = [f"export.gguf={json.dumps(list(gguf))}"] if gguf else []
    with finishing(), stopping_at_once():
        request = read_request(enter_workspace(), name, overrides)
        layout, settings, stages = request.layout, request.resolution.settings, list(STAGES)
        if settings.export.gguf:
            require_llama_cpp()
        register_run(request, ["export"])
        with experiment_lock(layout):
            _require_model(request)
        with warm_process():
            after_training = stages[stages.index("train") + 1 : stages.index("push")]
            run_stages(Launch(request, after_training), execute)
    exports, generations = Exports.found_in(layout.export), Generations.read(layout.generations)
    gates = export_gates(settings, exports, generations)
    if failures := [f"\n  {g.name}: {g.finding}" for g in gates if g.binds and not g.passed]:
        report = layout.report.relative_to(layout.root)
        raise GateError(f"A file of {name} failed its tests.{''.join(failures)}\nRead {report}.")
    return layout


def _require_model(request: RunRequest) -> None:
    layout = request.layout
    changed = set(request.resolution.changed_stages(layout)) & set(SHAPE_THE_MODEL)
    is_other_run = changed or request.resolution.run.fingerprint != fingerprint(layout)
    if is_other_run or not all(map(Outputs(layout).is_intact, ("download", "tokenize", "train"))):
        raise UserError(
            f"{layout.name} has no finished model for its present settings, and this command "
            f"never trains. Run `fournee run {layout.name}` first."
        )
