import random

import pytest

from fournee.training.diagnosis.doctor import diagnose
from fournee.training.diagnosis.past_run import PastRun
from fournee.training.evaluation.results.intervals import Comparison
from fournee.training.evaluation.results.metrics import Metrics
from fournee.training.records import History, ValidationRecord
from tests.training.planning.profiles import METHOD, experiment, profile, step

STEPS = 40
HEALTHY = {
    "reward": (0.2, 0.7),
    "flat_group_share": (0.2, 0.5),
    "entropy": (1.0, 0.6),
    "answer_tokens": (40, 45),
    "cut_off_share": (0.05, 0.05),
}


def examine(held_out=(0.2, 0.2), metric=(0.2, 0.6), **changes):
    """Each figure moves from its first value to its last, with a little noise."""
    noise = random.Random(0)

    def figures(number):
        return {
            name: (first + (last - first) * min(1, number / 25)) * noise.uniform(0.97, 1.03)
            for name, (first, last) in (HEALTHY | changes).items()
        }

    history = History(
        steps=[step(n, loss=0.0, figures=figures(n)) for n in range(1, STEPS + 1)],
        validations=[
            ValidationRecord(step=n, loss=-reward, tokens=1, seconds=0, figures={"reward": reward})
            for n, reward in zip((0, STEPS), held_out, strict=True)
        ],
    )
    task = Comparison(base=metric[0], value=metric[1], low=-1, high=1, items=50)
    settings = experiment(train={"rewards": ["exact_match"], "lr": 3e-6})
    account = profile(method=METHOD.model_copy(update={"objective": "grpo"}))
    metrics = Metrics(tasks={"chrf": task}, learnt_answers=False)
    return diagnose(PastRun("run", settings, history, account, metrics))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"flat_group_share": (0.3, 0.97)},  # the task has been learnt
        {"entropy": (1.0, 0.01), "held_out": (0.2, 0.9)},
        {"answer_tokens": (40, 120)},  # longer, with room to spare
    ],
)
def test_a_run_that_learns_gets_a_clean_bill(changes):
    assert examine(**changes) is None


@pytest.mark.parametrize(
    ("changes", "kind", "remedy"),
    [
        (
            {"reward": (0.01, 0.01), "flat_group_share": (0.96, 0.96)},
            "flat_rewards",
            "train.sampling.group_size=16",
        ),
        ({"entropy": (1.0, 0.01)}, "collapsing_entropy", "train.lr=1e-06"),
        (
            {"answer_tokens": (40, 220), "cut_off_share": (0.02, 0.6)},
            "growing_length",
            "train.sampling.max_new_tokens=512",
        ),
        ({"metric": (0.2, 0.1)}, "reward_hacking", "train.grpo.kl_weight=0.04"),
    ],
)
def test_each_fault_is_named_with_one_setting_to_change(changes, kind, remedy):
    found = examine(**changes)
    assert found.kind == kind
    assert found.command == f"fournee run run --set {remedy}"
