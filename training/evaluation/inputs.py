"""Finds a mistake in the inputs of the late stages before training, not hours after it."""

import os

from ..errors import UserError
from ..scoring.built_in import BUILT_IN
from ..scoring.metric import load_metric
from ..settings.experiment import Experiment
from ..settings.rounds import RoundSettings
from .benchmarks.harness import task_directions
from .benchmarks.tasks import read_benchmarks
from .generation.cases import own_tests
from .held_out.judge import check_judge
from .rejection import read_prompts


def check_inputs(settings: Experiment) -> None:
    read_benchmarks(settings.evaluate)
    own_tests(settings.generate)
    if settings.rounds:
        _check_rounds(settings.rounds)
    if "RANK" in os.environ:  # a compute node may have no network; its launcher has checked
        return
    if settings.evaluate.harness:
        task_directions(settings.evaluate)
    if settings.evaluate.judge:
        check_judge(settings.evaluate.judge)


def _check_rounds(rounds: RoundSettings) -> None:
    scorer = load_metric(rounds.scorer, "rounds.scorer")
    rows = read_prompts(rounds.prompts) if rounds.prompts else [{"prompt": ""}]
    for number, row in enumerate(rows if scorer.name in BUILT_IN else [], 1):
        try:
            scorer("", row)  # it raises if it cannot read the expected answer
        except UserError as error:
            raise UserError(f"rounds.scorer, on prompt {number}: {error}") from None
