"""Finds a mistake in the files of the late stages before training, not hours after it."""

from ..generation.cases import own_tests
from ..generation.rewards import load_scorer, read_prompts
from ..settings.experiment import Experiment
from .harness import refuse_unknown_tasks
from .questions import read_benchmarks


def check_inputs(settings: Experiment) -> None:
    read_benchmarks(settings.evaluate)
    own_tests(settings.generate)
    if settings.evaluate.harness:
        refuse_unknown_tasks(settings.evaluate)
    if settings.rounds:
        load_scorer(settings.rounds.scorer)
        if settings.rounds.prompts:
            read_prompts(settings.rounds.prompts)
