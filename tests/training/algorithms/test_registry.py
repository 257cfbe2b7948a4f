"""Adding an algorithm, from outside the package or as a built-in, and who may know of which."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from fournee.training import FourneeError, Group, Loss, Objective, OnPolicy, Trainer
from fournee.training.algorithms import registry
from fournee.training.algorithms.preference import PairObjective
from fournee.training.data.store import write_store
from fournee.training.recipe import settle
from fournee.training.scoring import rewards
from fournee.training.scoring.metric import load_metric
from fournee.training.settings.experiment import Experiment
from fournee.training.settings.train import TrainSettings
from tests import rewarded
from tests.engines import Crash, cramped, random_pairs, random_store, same_weights
from tests.tiny import tiny_model

ROOT = Path(__file__).parents[3]
LETTERS = ["rewards.py:letters"]


class Hinge(Objective):
    learns_from = "pairs"
    train_keys = ("beta",)

    def loss(self, scores):
        chosen, rejected = scores.sums().view(-1, 2).T
        margin = self.train.beta * (chosen - rejected)
        return Loss((1 - margin).relu().sum(), {"margin": margin})


class BestOfN(OnPolicy):
    def batch(self, rollouts):
        best = (max(group, key=lambda answer: answer.reward or 0) for group in rollouts)
        return [Group([answer.sample]) for answer in best]

    def loss(self, scores):
        return Loss(-scores.log_probs.sum())


class Anchored(Objective):
    needs_reference = True

    def loss(self, scores):
        gap = scores.log_probs - scores.ref_log_probs
        return Loss((gap.square() - scores.log_probs).sum(), {"gap": gap})


@pytest.fixture
def pairs(tmp_path):
    return write_store(tmp_path / "pairs", random_pairs(12), "chat", 64, "pairs")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("rewarded")), rewarded.prepare(folder)


@pytest.fixture
def prompts(prepared, monkeypatch):
    monkeypatch.chdir(prepared[0])
    monkeypatch.setattr(rewards, "load_metric", lambda name, key, _: load_metric(name, key))
    return prepared[1]


def history_of(data, **settings):
    usual = {"steps": 4, "batch_size": 12, "lr": 1e-2, "hardware": {"device": "cpu"}}
    trainer = Trainer(tiny_model(), data, **usual | settings)
    trainer.train()
    return trainer.history


def test_an_algorithm_on_pairs_reads_its_setting_and_widens_the_margin(pairs):
    first, *_, last = history_of(pairs, objective=Hinge(), beta=0.1).steps
    doubled = history_of(pairs, objective=Hinge(), beta=0.2, steps=1).steps[0]
    assert doubled.figures["margin"] == pytest.approx(2 * first.figures["margin"])
    assert last.figures["margin"] > first.figures["margin"] and last.loss < first.loss


@pytest.mark.parametrize("objective", [BestOfN(), f"{__file__}:BestOfN"], ids=["instance", "named"])
def test_an_algorithm_that_samples_raises_its_reward(objective, prompts):
    settings = {"rewards": LETTERS, "steps": 10, "lr": 3e-2, "sampling": {"group_size": 8}}
    history = rewarded.train(prompts, held_out=prompts, objective=objective, **settings).history
    assert history.steps[-1].figures["reward"] > history.steps[0].figures["reward"] + 0.1
    assert history.validations[-1].loss == -history.validations[-1].figures["reward"]


def test_an_algorithm_that_samples_resumes_exactly(prompts, tmp_path):
    settings = {"objective": BestOfN(), "rewards": LETTERS}
    saving = settings | {"folder": tmp_path, "checkpoint": {"every": 2}}
    with pytest.raises(KeyboardInterrupt):
        rewarded.train(prompts, callbacks=[Crash(4)], **saving)
    resumed, unbroken = (rewarded.train(prompts, **each) for each in (saving, settings))
    assert same_weights(resumed.model, unbroken.model)


def test_a_step_samples_once_however_often_it_is_cut(prompts):
    class Counting(BestOfN):
        steps = 0

        def batch(self, rollouts):
            self.steps += 1
            return super().batch(rollouts)

    model, algorithm = cramped(rewarded.lively(), 45), Counting()
    run = rewarded.train(prompts, model, objective=algorithm, rewards=LETTERS, steps=2)
    assert (run.history.events[0].kind, algorithm.steps) == ("out_of_memory", 2)


def test_an_objective_on_answers_may_compare_with_the_starting_model(tmp_path):
    first, *_, last = history_of(random_store(tmp_path), objective=Anchored()).steps
    assert first.figures["gap"] == pytest.approx(0, abs=1e-6) and last.figures["gap"] > 0.05


def test_a_setting_that_the_users_class_does_not_read_is_refused(pairs, prompts):
    with pytest.raises(FourneeError, match=r"gamma does nothing for .*Hinge"):
        history_of(pairs, objective=Hinge(), beta=0.1, gamma=1)
    with pytest.raises(FourneeError, match=r"set train.rewards or train.sampling.group_size"):
        history_of(prompts, objective=BestOfN())


def test_the_pipeline_reads_prompts_for_a_users_algorithm_without_loading_it():
    train = {"objective": "absent.py:BestOfN", "rewards": ["final_number"]}
    given = {"model": {"name": "base"}, "data": {"source": "a.jsonl"}, "train": train}
    assert Experiment.model_validate(given).data.learn_from == "prompts"


def test_a_built_in_needs_only_its_class_and_its_entry(pairs, monkeypatch):
    class Slic(PairObjective):
        name = "slic"

        def pair_loss(self, chosen, rejected):
            return (1 - self.margin(chosen, rejected)).relu()

    monkeypatch.setitem(registry.BUILT_IN, Slic.name, Slic)
    recipe = settle(TrainSettings(objective="slic"), None, 1)
    assert (recipe.lr, recipe.beta, recipe.algorithm.reference_passes) == (1e-6, 0.1, 1)
    first, *_, last = history_of(pairs, objective="slic").steps
    assert last.loss < first.loss == pytest.approx(1, abs=1e-5)


def test_no_code_outside_algorithms_names_one():
    """The self-test is a list of checks by name, and the importer translates other tools' names."""
    exempt = ("algorithms", "selftest", "importing", "importer")
    sources = [
        path
        for top in ("cli", "flows", "tasks", "training")
        for path in (ROOT / top).rglob("*.py")
        if not set(exempt) & set(path.relative_to(ROOT).parts)
    ]
    named = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in list(registry.BUILT_IN)
    ]
    assert named == []


def test_the_settings_ask_the_algorithms_without_torch_or_numpy():
    program = (
        "import sys; from fournee.training.recipe import TrainSettings, settle;"
        "settle(TrainSettings(rewards=['a']), None, 1); print({'torch', 'numpy'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
