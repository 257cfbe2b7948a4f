"""Preflight checks of the gates and the push, before training is paid for."""

from ...training.data.store import TokenStore
from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.errors import UserError
from ...training.evaluation.benchmarks.harness import task_directions, tasks_with_intervals
from ...training.evaluation.results.answers import cluster_of
from ...training.evaluation.results.gates import wrong_direction
from ...training.evaluation.results.intervals import MIN_INTERVAL_ROWS
from ...training.evaluation.results.metrics import PREFERENCE
from ...training.publishing.files import refuse_secrets_in_model
from ..evaluation.generation_tests import generation_suite
from ..evaluation.held_out import evaluation_of, held_out_split
from ..workspace.job import Job

_HOLD_OUT_ADVICE = "Set data.test_size"
_SCORE_ADVICE = "Name a metric in evaluate.metrics or a judge in evaluate.judge"


def refuse_unpublishable(job: Job) -> None:
    settings, gates, publishing = job.settings, job.settings.gates, bool(job.settings.push.repo)
    if publishing:
        refuse_secrets_in_model(settings)
    if publishing or gates.model_dump(exclude_defaults=True):
        _refuse_gates_with_nothing_to_measure(job, publishing)
    if gates.max_scores or gates.min_scores.keys() & settings.evaluate.harness:
        _refuse_wrong_directions(job)


def _refuse_wrong_directions(job: Job) -> None:
    gates, directions = job.settings.gates, task_directions(job.settings.evaluate)
    for key, limits in (("min_scores", gates.min_scores), ("max_scores", gates.max_scores)):
        for task in limits.keys() & job.settings.evaluate.harness:
            if task not in directions:
                raise UserError(
                    f"gates.{key} names {task}, which has no score of its own. Name one of "
                    f"{', '.join(directions)}, there and in evaluate.harness."
                )
            if fault := wrong_direction(key, task, directions[task]):
                raise UserError(f"{fault}.")


def _refuse_gates_with_nothing_to_measure(job: Job, publishing: bool) -> None:
    settings, gates = job.settings, job.settings.gates
    tokenizer = load_tokenizer(job.layout.tokenizer)
    held_out = TokenStore(job.layout.tokens / held_out_split(job))
    evaluation = evaluation_of(job, tokenizer)
    asked = evaluation.examples
    on_prompts = held_out.learn_from == "prompts"
    has_loss = len(held_out) > 0 and not on_prompts
    has_preferences = len(held_out) > 0 and held_out.learn_from in ("pairs", "labels")

    def need(is_there: object, gate: str, what: str, remedy: str, way_out: str = "") -> None:
        if not is_there:
            raise UserError(
                f"gates.{gate} needs {what}, and this run will have none, so the model would be "
                f"held back after training. {remedy}, or {way_out or f'remove gates.{gate}'}."
            )

    if (gates.beats_base or (publishing and gates.beats_base is None)) and not settings.rounds:
        off = "set gates.beats_base: false"
        need(len(held_out), "beats_base", "held-out rows", _HOLD_OUT_ADVICE, off)
        need(has_loss or asked, "beats_base", "a score of held-out answers", _SCORE_ADVICE, off)
    if gates.beats_commonest:
        answers = [example for example in asked if example.row.reference]
        need(answers, "beats_commonest", "a metric on held-out rows with answers", _SCORE_ADVICE)
    if gates.writes_labels:
        need(
            asked and evaluation.labels,
            "writes_labels",
            "held-out rows with labels",
            _HOLD_OUT_ADVICE,
        )
    if gates.min_tests or (publishing and gates.min_tests is None):
        tests, off = generation_suite(job, tokenizer).cases, "set gates.min_tests: 0"
        need(tests, "min_tests", "generation tests", "Write some in generate.tests", off)
    if gates.max_drift is not None:
        is_new = settings.model.from_scratch
        need(not is_new, "max_drift", "a base to drift from", "Start from a trained model")

    limits = ("max_loss", "max_perplexity", "max_bits_per_byte")
    on_loss = [name for name in limits if getattr(gates, name) is not None]
    for gate in on_loss + ["min_gains.loss"] * ("loss" in gates.min_gains):
        need(has_loss, gate, "a held-out loss", "Hold out rows that have answers")
    for key in ("min_scores", "min_gains"):
        if PREFERENCE in getattr(gates, key):
            remedy = "Train on pairs or labels, and hold some out"
            need(has_preferences, f"{key}.{PREFERENCE}", "held-out preferences", remedy)
    of_answers = {"judge", *(settings.evaluate.metrics or settings.train.rewards)}
    for key in ("min_scores", "min_gains"):
        if "accuracy" in getattr(gates, key).keys() - of_answers:
            is_chosen, remedy = (
                evaluation.chosen_metric == "accuracy",
                "Name it in evaluate.metrics",
            )
            need(is_chosen, f"{key}.accuracy", "that metric", remedy)
            of_answers.add("accuracy")
    for name in gates.min_scores.keys() & of_answers:
        need(asked, f"min_scores.{name}", "held-out chats", _HOLD_OUT_ADVICE)
    for name in gates.min_gains.keys() & settings.evaluate.harness:
        has_interval = name in tasks_with_intervals(settings.evaluate)
        remedy = "Limit its score with gates.min_scores or gates.max_scores instead"
        need(has_interval, f"min_gains.{name}", "a score for each item", remedy)
    clusters = {cluster_of(example.row.key) for example in asked}
    unit = "images" if held_out.has_images else "rows"
    for name in gates.min_gains.keys() & {*of_answers, "loss", PREFERENCE}:
        rows = len(clusters) if name in of_answers or held_out.has_images else len(held_out)
        what = f"an interval, which takes {MIN_INTERVAL_ROWS} held-out {unit}"
        need(rows >= MIN_INTERVAL_ROWS, f"min_gains.{name}", what, "Raise data.test_size")
