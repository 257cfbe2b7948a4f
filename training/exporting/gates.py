"""Whether each exported file may be published."""

from collections.abc import Iterator

from ..display.units import number
from ..evaluation.generation.results import Generations
from ..evaluation.results.gates import Gate, tests_needed
from ..settings.experiment import Experiment
from .results import CheckedFile, Exports


def export_gates(settings: Experiment, exports: Exports, model: Generations) -> Iterator[Gate]:
    """A file was asked for, so its own gate always binds. Its tests bind as the model's do."""
    checked = {file.variant: file for file in exports.files}
    needed = tests_needed(settings.gates, model)
    binds = settings.push.repo is not None or settings.gates.min_tests is not None
    for variant in dict.fromkeys([*settings.export.variants, *checked]):
        if not (file := checked.get(variant)):
            yield Gate(f"export.{variant}", False, f"no {variant} file was made and tested")
            continue
        yield _is_the_model(file, exports.loss, settings.export.margin_of(variant))
        if needed and file.answers:
            finding = f"as {variant}, {file.passed} of {model.total} tests pass; {needed} must"
            yield Gate(f"min_tests.{variant}", file.passed >= needed, finding, binds)


def _is_the_model(file: CheckedFile, loss: float | None, margin: float) -> Gate:
    name = f"export.{file.variant}"
    if file.faults:
        return Gate(name, False, f"{file.name} is not the model: {'; '.join(file.faults)}")
    if file.loss is None or loss is None:
        return Gate(name, False, f"no loss was measured for {file.name}, for lack of an answer")
    finding = (
        f"as {file.variant}, held-out loss is {number(file.loss)}; it must be within {margin:g} "
        f"of the model's {number(loss)} (export.margin)"
    )
    return Gate(name, abs(file.loss - loss) <= margin, finding)
