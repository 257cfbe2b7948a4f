import json

import pytest
import yaml

from fournee.training.errors import UserError
from fournee.training.evaluation.benchmarks import harness
from fournee.training.evaluation.benchmarks.harness import (
    harness_scores,
    task_directions,
    tasks_with_intervals,
)
from fournee.training.settings.evaluation import EvaluateSettings
from tests.tiny import tiny_model, tiny_tokenizer

pytest.importorskip("lm_eval")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("harness")]

CHOICE = {"output_type": "multiple_choice", "doc_to_choice": ["pain", "sel"], "doc_to_target": 0}
TASKS = {
    "quiz": CHOICE | {"metric_list": [{"metric": "acc"}]},
    "prose": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "query",
        "metric_list": [{"metric": "word_perplexity"}],
    },
    "needy": CHOICE | {"process_results": "FUNCTION", "metric_list": [{"metric": "acc"}]},
    "risky": CHOICE | {"unsafe_code": True},
}


@pytest.fixture(scope="module")
def settings_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = (json.dumps({"query": f"Répète {number} fois"}) for number in range(60))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    (folder / "late.py").write_text("def score(doc, results):\n    import no_such_scorer\n")
    data = {"dataset_path": "json", "test_split": "test", "doc_to_text": "query"}
    data["dataset_kwargs"] = {"data_files": {"test": str(folder / "rows.jsonl")}}
    for name, task in TASKS.items():
        text = yaml.safe_dump({"task": name} | data | task)
        (folder / f"{name}.yaml").write_text(text.replace("FUNCTION", "!function late.score"))
    from lm_eval.tasks import TaskManager

    ours_alone = TaskManager(include_path=str(folder), include_defaults=False)  # quicker to index
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "_catalogue", lambda folder: ours_alone)
        yield lambda *names, **more: EvaluateSettings(harness=list(names), **more)


def test_a_perplexity_is_known_to_be_better_when_lower(settings_for):
    assert task_directions(settings_for("quiz", "prose")) == {"quiz": True, "prose": False}
    assert tasks_with_intervals(settings_for("quiz", "prose")) == {"quiz"}


def test_the_items_are_a_fixed_random_sample(settings_for):
    settings, tokenizer = settings_for("quiz", items=10), tiny_tokenizer()
    first, second = (harness_scores(tiny_model(), tokenizer, settings)["quiz"] for _ in range(2))
    places = [int(key.split()[0]) for key in first.rows]
    assert first.rows.keys() == second.rows.keys() and first.score.items == len(places) == 10
    assert max(places) > 30


@pytest.mark.parametrize(
    ("task", "message"), [("needy", "lacks a package.*no_such_scorer"), ("risky", "in a sandbox")]
)
def test_a_task_that_cannot_finish_fails_without_a_model(settings_for, task, message):
    with pytest.raises(UserError, match=message):
        task_directions(settings_for(task))
