import csv
import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from fournee.cli.app import app
from fournee.tasks.evaluation.held_out import check_evaluation
from fournee.tasks.evaluation.results import read_verdict
from fournee.tasks.evaluation.workload import evaluation_work
from fournee.tasks.stages.evaluate import choose_checkpoint
from fournee.training.data.store import TokenStore, write_store
from fournee.training.data.tokens.tokenizer import load_tokenizer
from fournee.training.errors import UserError
from fournee.training.evaluation.held_out.preferences import with_mistakes
from fournee.training.evaluation.results.answers import Answers
from fournee.training.evaluation.results.gates import check_gates
from fournee.training.evaluation.results.intervals import Comparison
from fournee.training.evaluation.results.metrics import Metrics
from fournee.training.planning.plan import Plan
from fournee.training.sampling import decoder
from fournee.training.sampling import sampler as sampling
from tests.finished import ANSWER, RESULTS, SETTINGS, TRAINING, run_stages
from tests.tiny import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow


METRICS = "outputs/tiny/metrics.json"


def plain_nats(folder, store):
    model, nats = AutoModelForCausalLM.from_pretrained(folder), 0.0
    for sample, targets in zip(store, store.supervised, strict=True):
        ids = torch.tensor(sample.ids)[None]
        labels = ids.where(torch.tensor(sample.mask), -100)
        nats += model(ids, labels=labels).loss.item() * targets
    return nats


def test_the_metrics_are_plain_transformers_losses_on_the_test_split(workspace):
    metrics, layout = workspace.read(METRICS), workspace.layout()
    store = TokenStore(layout.tokens / "test")
    nats, tokens = plain_nats(layout.model, store), store.supervised.sum()
    assert metrics["split"] == "test"
    assert metrics["loss"] == pytest.approx(nats / tokens, rel=1e-3)
    assert metrics["base_loss"] == pytest.approx(plain_nats("model", store) / tokens, rel=1e-4)
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))
    bits = nats / math.log(2) / (len(store) * len(ANSWER.encode()))
    assert metrics["bits_per_byte"] == pytest.approx(bits, rel=1e-3)
    assert metrics["loss"] < metrics["base_loss"] / 4


def test_without_a_test_split_validation_serves_and_without_either_no_loss_is_given(workspace):
    for emptied, used in (("test", "validation"), ("validation", None)):
        write_store(workspace.layout().tokens / emptied, [], "chat", 64)
        run_stages(workspace, ["evaluate", "report"])
        metrics = workspace.read(METRICS)
        assert (metrics["split"], metrics["loss"] is None) == (used, used is None)


def test_benchmarks_score_both_models_and_the_token_cap_holds(workspace):
    row = {"context": "Voici:", "continuation": "pain."}
    (workspace.root / "echo.jsonl").write_text(json.dumps(row))
    whole = workspace.read(METRICS)["tokens"]
    run_stages(workspace, ["evaluate"], ["evaluate={benchmarks: [echo.jsonl], tokens: 70}"])
    metrics = workspace.read(METRICS)
    assert (metrics["scores"]["echo"]["value"], metrics["core"]) == (1, 1)
    assert (metrics["base_scores"]["echo"]["value"], metrics["base_core"]) == (0, 0)
    assert 0 < metrics["tokens"] < whole


def test_any_checkpoint_can_be_evaluated_alone(workspace):
    def loss(*arguments):
        result = CliRunner().invoke(app, ["evaluate", "tiny", "--json", *arguments])
        assert result.exit_code == 0, result.exception
        return json.loads(result.stdout)["loss"]

    before = workspace.read(METRICS)
    assert loss() == pytest.approx(before["loss"])
    assert loss("--checkpoint", "20") > before["loss"]
    assert workspace.read("outputs/tiny/evaluations/step-20.json")["loss"] > before["loss"]
    assert workspace.read(METRICS) == before
    with pytest.raises(UserError, match=r"no checkpoint step-7\. tiny has .*step-20, .*step-40"):
        choose_checkpoint(workspace.job(), "step-7")


def report(workspace):
    return workspace.layout().report.read_text(encoding="utf-8")


def test_with_no_metric_named_one_is_chosen_and_the_report_opens_with_its_verdict(workspace):
    metrics = workspace.read(METRICS)
    task = metrics["tasks"]["exact_match"]
    assert (task["value"], task["base"], task["items"]) == (1, 0, 24) and 0 < task["low"] < 1
    change = metrics["loss_change"]
    assert change["low"] < metrics["loss"] - metrics["base_loss"] < change["high"] < 0
    assert metrics["drift_range"][0] < metrics["drift"] < metrics["drift_range"][1]
    assert "Better than its base" in report(workspace)
    said = str(read_verdict(workspace.job()))
    assert said.startswith("Better than its base. Ready to publish.\n- exact_match is 1")
    assert "exact_match was chosen to suit the data" in report(workspace)


def test_the_verdict_is_worse_or_says_that_the_rows_are_too_few(workspace):
    (workspace.root / "mine.py").write_text(
        "wordy = lambda answer, row: answer != row['completion']"
    )
    run_stages(workspace, ["evaluate", "report"], ["evaluate.metrics=[mine.py:wordy]"])
    assert workspace.read(METRICS)["tasks"]["mine.py:wordy"]["high"] < 0
    mistakes = list(csv.DictReader(workspace.layout().mistakes.open(encoding="utf-8")))
    lines = (workspace.root / "chats.jsonl").read_text().splitlines()
    assert len(mistakes) == 24
    assert all(json.loads(lines[int(m["line"]) - 1])["prompt"] == m["prompt"] for m in mistakes)
    assert "Worse than its base" in report(workspace) and "Held back" in report(workspace)
    run_stages(workspace, ["evaluate", "report"], ["evaluate.rows=2"])
    assert "Too few rows to tell" in report(workspace) and "would settle" not in report(workspace)


def test_a_metric_that_fails_loses_no_answer_and_its_mend_loads_no_model(workspace, monkeypatch):
    shutil.rmtree(workspace.layout().shared_answers)
    shutil.rmtree(workspace.layout().state / "answers")
    metric, named = workspace.root / "mine.py", ["evaluate.metrics=[mine.py:score]"]
    metric.write_text("def score(answer, row):\n    return row['absent']\n")
    with pytest.raises(
        UserError, match=r"chats.jsonl line \d+: .*KeyError.*kept in outputs/tiny/answ"
    ):
        run_stages(workspace, ["evaluate"], named)
    assert workspace.read("outputs/tiny/answers.json")["tuned"]["replies"][0]["text"] == ANSWER

    monkeypatch.setattr("fournee.tasks.evaluation.models.placed", None)
    metric.write_text("def score(answer, row):\n    return row['prompt'].startswith('Répète')\n")
    run_stages(workspace, ["evaluate"], named)
    assert workspace.read(METRICS)["tasks"]["mine.py:score"]["value"] == 1


def test_another_experiment_on_the_same_base_does_not_load_it(workspace, monkeypatch):
    workspace.write_params(tiny=SETTINGS, other={"train": {"steps": 2, "seed": 1}})
    monkeypatch.setattr("fournee.tasks.evaluation.cached_models.base_model", pytest.fail)
    run_stages(workspace, (*TRAINING, "evaluate", "generate"), name="other")
    ours, theirs = workspace.read(METRICS), workspace.read("outputs/other/metrics.json")
    assert ours["base_loss"] == theirs["base_loss"] and ours["drift"] > theirs["drift"] > 0


def test_a_metric_that_cannot_suit_the_data_is_refused_before_training(workspace):
    with pytest.raises(UserError, match=r"chats.jsonl line \d+: .* does not hold a number"):
        check_evaluation(workspace.job(overrides=["evaluate.metrics=final_number"]))


def test_high_drift_is_flagged_by_the_report_and_the_doctor(workspace):
    assert "Drift is high" not in report(workspace)  # random weights have nothing to forget
    run_stages(workspace, ["report"], ["gates.max_drift=0.01"])
    assert "The general answer that changed most" in report(workspace)
    found = json.loads(CliRunner().invoke(app, ["doctor", "tiny", "--json"]).stdout)
    assert found["kind"] == "high_drift" and found["command"].endswith("train.replay=0.25")


def test_any_model_is_scored_on_the_same_rows_and_tests_with_its_own_tokenizer(workspace):
    def scores(model):
        result = CliRunner().invoke(app, ["evaluate", "tiny", "--model", model, "--json"])
        assert result.exit_code == 0, result.exception
        return json.loads(result.stdout)

    own, before = scores("outputs/tiny/model"), workspace.read(METRICS)
    assert (own["tasks"], own["tests_passed"]) == (before["tasks"], 6)
    assert own["loss"] == pytest.approx(before["loss"])

    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["Voici: pain"])
    tokenizer.save_pretrained("shelf")
    tiny_model("gpt2", vocab_size=len(tokenizer)).save_pretrained("shelf")
    other = scores("shelf")
    assert other["against_trained"]["exact_match"]["high"] < 0 == other["tests_passed"]
    assert other["bits_change"] and not other["loss_change"]
    said = CliRunner().invoke(app, ["evaluate", "tiny", "--model", "shelf"]).stdout
    assert "Worse than tiny" in said and "Held-out loss" not in said
    assert workspace.read(METRICS) == before


def test_pairs_are_judged_by_preference_accuracy_and_not_by_their_loss(workspace):
    pairs = ({"prompt": f"sel {n}", "chosen": "pain", "rejected": "eau et sel"} for n in range(60))
    (workspace.root / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    data = {"source": "pairs.jsonl", "test_size": 12}
    gates = {"beats_base": True, "min_scores": {"preference_accuracy": 0.9}}
    workspace.write_params(tiny={"data": data, "gates": gates})
    job = run_stages(workspace, TRAINING + RESULTS)
    metrics = workspace.read(METRICS)
    assert (metrics["preference_accuracy"], metrics["shorter_wins"]) == (1, 1)
    assert list(metrics["tasks"]) == ["preference_accuracy"]
    assert metrics["tasks"]["preference_accuracy"]["base"] == 0.5
    assert "length alone could explain this" in report(workspace)
    found = Answers.read(job.layout.answers).tuned.agreement
    lost = found.model_copy(update={"rows": found.rows | {list(found.rows)[3]: 0.0}})
    test = TokenStore(job.layout.tokens / "test")
    (mistake,) = with_mistakes(lost, job.layout.rows, test, 10**6).mistakes
    assert not found.mistakes and (mistake.expected, mistake.answer) == ("pain", "eau et sel")
    assert mistake.where == f"pairs.jsonl line {int(mistake.prompt.split()[1]) + 1}"
    assert f"{mistake.prompt}<" in load_tokenizer(job.layout.tokenizer).decode(test.prompt(6))
    risen = Metrics.read(job.layout.metrics).model_copy(update={"loss": 99.0})
    assert not any(gate.holds_back for gate in check_gates(job.settings.gates, risen, None))


def test_a_benchmark_that_fell_is_on_the_first_screen(workspace):
    fell = Comparison(value=0.3, base=0.6, low=-0.4, high=-0.2, items=200)
    metrics = Metrics.read(workspace.layout().metrics)
    metrics.model_copy(update={"score_changes": {"quiz": fell}}).write(workspace.layout().metrics)
    run_stages(workspace, ["report"])
    assert "quiz went from 0.6000 to 0.3000" in report(workspace)
    assert read_verdict(workspace.job()).tone == "warn"


def test_the_forecast_s_work_bounds_what_is_written_and_leaves_out_a_cached_base(
    workspace, monkeypatch
):
    job, written = workspace.job(), []
    method = Plan.read(job.layout.plan).method
    cached = evaluation_work(job, method)
    shutil.rmtree(job.layout.shared_answers)
    shutil.rmtree(job.layout.state / "answers")
    expected, most = evaluation_work(job, method), evaluation_work(job, method, most=True)

    def answer_of(request, tokenizer, real=sampling.answer_of):
        written.append(len(request.ids))
        return real(request, tokenizer)

    monkeypatch.setattr(sampling, "answer_of", answer_of)
    for stage in ("evaluate", "generate"):
        written.clear()
        run_stages(workspace, [stage])
        assert cached[stage].new_tokens < sum(written) <= most[stage].new_tokens
        assert expected[stage].new_tokens == pytest.approx(sum(written), rel=0.15)


def test_the_forecast_counts_a_shared_prefix_as_prefill_does(workspace, monkeypatch):
    job, shared = workspace.job(), []
    shutil.rmtree(job.layout.shared_answers)
    shutil.rmtree(job.layout.state / "answers")
    method = Plan.read(job.layout.plan).method
    packed, padded = (
        evaluation_work(job, method.model_copy(update={"fast_path": fast}))["evaluate"]
        for fast in (True, False)
    )

    def pack(samples, share_prefix, real=decoder.pack):
        whole, found = real(samples, False), real(samples, share_prefix)
        shared.append(whole.ids.numel() - found.ids.numel())
        return found

    monkeypatch.setattr(decoder, "pack", pack)
    run_stages(workspace, ["evaluate"])
    assert padded.read_tokens - packed.read_tokens == pytest.approx(sum(shared), rel=0.15)
    assert sum(shared) > packed.read_tokens / 10


def test_a_run_on_rewards_is_judged_by_them(workspace):
    rows = (json.dumps({"prompt": f"sel {n}"}) for n in range(40))
    (workspace.root / "prompts.jsonl").write_text("\n".join(rows))
    (workspace.root / "mine.py").write_text("size = lambda answer, row: len(answer)")
    sampling = {"max_new_tokens": 4, "group_size": 2}
    train = {"steps": 2, "batch_size": 2, "rewards": ["mine.py:size"], "sampling": sampling}
    workspace.write_params(tiny={"data": {"source": "prompts.jsonl"}, "train": train})
    job = run_stages(workspace, TRAINING + RESULTS)
    metrics = workspace.read(METRICS)
    assert (list(metrics["tasks"]), metrics["loss"]) == (["mine.py:size"], None)
    assert workspace.read("outputs/tiny/answers.json")["max_new_tokens"] == 4
    assert "held-out mine.py:size is" in read_verdict(job).gates[0].finding
    assert "Sampled answers over time" in report(workspace)
