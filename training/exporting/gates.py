"""Whether each exported file may be published."""

from collections.abc import Iterator

from ..display.units import number
from ..evaluation.generation.results import Generations
from ..evaluation.results.gates import Gate, tests_needed
from ..settings.experiment import Experiment
from ..settings.export import ExportSettings
from .results import MODELFILE, CheckedFile, Exports


def export_gates(settings: Experiment, exports: Exports, model: Generations) -> Iterator[Gate]:
    """A file was asked for, so its own gate always binds. Its tests bind as the model's do."""
    if exports.faults:
        finding = f"in transformers, the export is not the model: {'; '.join(exports.faults)}"
        yield Gate("export.model", False, finding)
    if settings.export.modelfile and exports.no_modelfile:
        yield Gate("export.ollama", False, f"no Modelfile was written: {exports.no_modelfile}")
    checked = {file.variant: file for file in exports.checked}
    for variant in dict.fromkeys([*settings.export.variants, *checked]):
        if not (file := checked.get(variant)):
            yield Gate(f"export.{variant}", False, f"no {variant} file was made and tested")
            continue
        yield _is_the_model(file, exports, settings.export)
        if settings.gates.min_tests != 0 and (file.answers or not file.faults):
            yield _enough_tests(file, settings, model)


def _enough_tests(file: CheckedFile, settings: Experiment, model: Generations) -> Gate:
    name, needed = f"min_tests.{file.variant}", tests_needed(settings.gates, model)
    binds = settings.push.repo is not None or settings.gates.min_tests is not None
    if not file.answers:
        finding = f"no generation test ran on {file.name}: set generate.tests"
        return Gate(name, False, finding, binds, measured=False)
    how = f"in {file.engine}" if file.name == MODELFILE else f"as {file.variant}"
    finding = f"{how}, {file.passed} of {model.total} tests pass; {needed} must"
    return Gate(name, file.passed >= needed, finding, binds)


def _is_the_model(file: CheckedFile, exports: Exports, settings: ExportSettings) -> Gate:
    name, loss = f"export.{file.variant}", exports.loss
    if file.faults:
        return Gate(name, False, f"{file.name} is not the model: {'; '.join(file.faults)}")
    if file.name == MODELFILE:  # its weights are a GGUF file's, which has its own gate
        return Gate(name, True, f"{file.engine} builds the prompts that training did")
    margin = settings.margin_of(file.variant)
    if file.loss is None or loss is None:
        return Gate(name, False, f"no loss was measured for {file.name}, for lack of an answer")
    finding = (
        f"as {file.variant}, held-out loss is {number(file.loss)}; it must be within {margin:g} "
        f"of the model's {number(loss)} (export.margin)"
    )
    return Gate(name, abs(file.loss - loss) <= margin, finding)
