"""Score one multiple-choice file with Fournée and with lm-evaluation-harness, and compare.

    python -m benchmarks.harness_agreement FILE MODEL [--letters] [--items N]

FILE has AQuA's rows: `question`, `options` and the `correct` letter. Both sides get the same
prompt, and take the option of lowest summed loss. Exits with 1 if they differ on any question.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase
from typing import Any

from lm_eval.evaluator import simple_evaluate
from lm_eval.tasks import TaskManager

from fournee.training.evaluation.benchmarks.harness import as_harness_model
from fournee.training.evaluation.benchmarks.scoring import ScoredQuestion, respond
from fournee.training.evaluation.benchmarks.tasks import read_benchmarks
from fournee.training.models.loading import load
from fournee.training.settings.evaluation import BenchmarkSettings, EvaluateSettings


def posed(row: dict[str, Any], letters: bool) -> dict[str, Any]:
    query, choices = row["question"].strip(), row["options"]
    if letters:
        query, choices = "\n".join([query, *choices]), list(ascii_uppercase[: len(choices)])
    gold = ascii_uppercase.index(row["correct"])
    return {"query": f"{query}\nAnswer:", "choices": choices, "gold": gold}


def ours(model: Any, tokenizer: Any, file: Path) -> list[ScoredQuestion]:
    settings = EvaluateSettings(benchmarks=[BenchmarkSettings(file=str(file), rule="sum")])
    return respond(model, tokenizer, read_benchmarks(settings)[0], None, settings.tokens)


def theirs(model: Any, tokenizer: Any, file: Path) -> list[dict[str, Any]]:
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(file.parent)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    report: Any = simple_evaluate(
        model=as_harness_model(model, tokenizer),
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    return sorted(report["samples"]["quiz"], key=lambda sample: sample["doc_id"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("--letters", action="store_true", help="list the options; score a letter")
    parser.add_argument("--items", type=int, help="only the first questions")
    given = parser.parse_args()

    rows = given.file.read_bytes().splitlines()[: given.items]
    model, tokenizer = load(given.model)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "quiz.jsonl")
        file.write_text("\n".join(json.dumps(posed(json.loads(r), given.letters)) for r in rows))
        responses, samples = ours(model, tokenizer, file), theirs(model, tokenizer, file)

    own = [[option.nats for option in response.options] for response in responses]
    other = [[-likelihood for likelihood, _ in sample["filtered_resps"]] for sample in samples]
    pairs = list(zip(own, other, strict=True))
    same = sum(a.index(min(a)) == b.index(min(b)) for a, b in pairs)
    gap = max(abs(x - y) for a, b in pairs for x, y in zip(a, b, strict=True))
    print(f"Fournée's accuracy: {fmean(response.correct for response in responses):.4f}")
    print(f"The harness's accuracy: {fmean(sample['acc'] for sample in samples):.4f}")
    print(f"The same choice on {same} of {len(pairs)} questions")
    print(f"The largest difference in an option's loss: {gap:.1e} nats")
    return int(same != len(pairs))


if __name__ == "__main__":
    sys.exit(main())
