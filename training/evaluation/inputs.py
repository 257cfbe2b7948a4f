"""Finds a mistake in the inputs of the late stages before training, not hours after it."""

from ..errors import UserError
from ..generation.cases import own_tests
from ..generation.rejection import read_prompts
from ..scoring.metric import load_metric
from ..settings.experiment import Experiment
from .harness import refuse_unknown_tasks
from .questions import read_benchmarks


def check_inputs(settings: Experiment) -> None:
    _refuse_gates_without_data(settings)
    read_benchmarks(settings.evaluate)
    own_tests(settings.generate)
    if settings.evaluate.harness:
        refuse_unknown_tasks(settings.evaluate)
    if settings.rounds:
        load_metric(settings.rounds.scorer, "rounds.scorer")
        if settings.rounds.prompts:
            read_prompts(settings.rounds.prompts)


def _refuse_gates_without_data(settings: Experiment) -> None:
    data, gates = settings.data, settings.gates
    compares = gates.beats_base or (gates.beats_base is None and settings.push.repo)
    if gates.max_drift is not None and settings.model.from_scratch:
        raise UserError(
            "gates.max_drift needs a base to drift from, and this model is new. Remove it."
        )
    limits = (
        gates.max_loss,
        gates.max_perplexity,
        gates.max_bits_per_byte,
        gates.min_gains.get("loss"),
    )
    if data.test_size == data.validation_size == 0 and (compares or set(limits) != {None}):
        raise UserError(
            "The gates need a held-out loss, but data.test_size and data.validation_size are both "
            "0. Hold some data out, or set gates.beats_base: false and no limit on the loss."
        )
