"""What an experiment's models are asked on its held-out data, and how the answers are scored."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ...training.data.store import TokenStore
from ...training.data.summary import DataSummary
from ...training.data.tokenizer import load_tokenizer
from ...training.errors import UserError
from ...training.evaluation.answers import Answers, Findings
from ...training.evaluation.drift import DriftProbe
from ...training.evaluation.general_prompts import DRIFT_PROMPTS
from ...training.evaluation.held_out import answer_length, exercises
from ...training.evaluation.inputs import check_inputs
from ...training.evaluation.judge import Judge
from ...training.evaluation.measures import Evaluation
from ...training.evaluation.metrics import JUDGE, Split
from ...training.evaluation.preferences import agreement, log_probs
from ...training.evaluation.questions import read_benchmarks
from ...training.generation.cached_model import CachedModel
from ...training.scoring.built_in import BUILT_IN, suited_metric
from ...training.scoring.metric import load_metric
from ...training.settings.evaluation import EvaluateSettings
from ..workspace.job import Job
from .cached_models import cached_base, encoder

log = logging.getLogger(__name__)

_MOST_ROWS, _FEWEST_ROWS = 500, 30
_LONGEST_ANSWER, _LONGEST_UNASKED_ANSWER = 1024, 192  # tokens
# With no metric named, the answers may take this many tokens, or a hundredth of the data's.
_UNASKED_TOKENS = 4096


def held_out_split(job: Job) -> Split:
    return "test" if len(TokenStore(job.layout.tokens / "test")) else "validation"


def _learnt_from(job: Job) -> str:
    data_has = TokenStore(job.layout.tokens / "train").learn_from
    as_answers = data_has != "prompts" and job.settings.train.objective == "sft"
    return "answers" if as_answers else data_has


def _settings_of(job: Job) -> EvaluateSettings:
    """A run on rewards is scored as it was trained, unless `evaluate` says otherwise."""
    settings, train = job.settings.evaluate, job.settings.train
    if not train.rewards:
        return settings
    raised = [name for name, weight in train.reward_weights.items() if weight > 0]
    as_trained = {
        "metrics": raised if settings.metrics is None else settings.metrics,
        "max_new_tokens": settings.max_new_tokens or train.sampling.max_new_tokens,
    }
    return settings.model_copy(update=as_trained)


def evaluation_of(job: Job, tokenizer: Any) -> Evaluation:
    settings, rounds = _settings_of(job), job.settings.rounds
    asked_for = bool(settings.metrics or settings.judge)
    # A round of rejection sampling holds out the model's own answers, which prove nothing.
    may_choose = settings.metrics is None and not (rounds and rounds.after)
    may_choose &= _learnt_from(job) in ("answers", "prompts")  # preferences have their accuracy
    most = (settings.rows or _MOST_ROWS) if asked_for or may_choose else 0
    encode, max_length = encoder(job, tokenizer), job.settings.data.max_length
    asked = exercises(job.layout.rows, held_out_split(job), encode, max_length, most)
    longest = _LONGEST_ANSWER if asked_for else _LONGEST_UNASKED_ANSWER
    length = settings.max_new_tokens or answer_length(asked, tokenizer, longest)
    chosen = None
    if may_choose and asked and all(exercise.row.reference for exercise in asked):
        chosen = suited_metric([exercise.row.fields for exercise in asked])
    if not (asked_for or settings.rows):
        trained_on = DataSummary.read(job.layout.tokens / "summary.json").splits["train"].tokens
        asked = asked[: max(_FEWEST_ROWS, max(_UNASKED_TOKENS, trained_on // 100) // length)]
    asked = asked if asked_for or chosen else []
    return Evaluation(settings, read_benchmarks(settings), asked, length, chosen)


def drift_probe(job: Job, tokenizer: Any) -> DriftProbe | None:
    """A base that never learnt to chat goes on from each prompt as plain text."""
    if job.settings.model.from_scratch:
        return None
    if general_kind(job) == "chat":
        return DriftProbe("chat", DRIFT_PROMPTS, list(map(encoder(job, tokenizer), DRIFT_PROMPTS)))
    return DriftProbe("text", DRIFT_PROMPTS, [tokenizer.encode(f"{p}\n") for p in DRIFT_PROMPTS])


def general_kind(job: Job) -> Literal["chat", "text"]:
    model = job.settings.model
    if model.name and TokenStore(job.layout.tokens / "test").kind == "chat":
        with suppress(UserError):  # its folder need not hold a tokenizer
            return "chat" if load_tokenizer(model.name, model.revision).chat_template else "text"
    return "text"


def answers_beside_base(job: Job, tuned: CachedModel) -> Answers:
    """All the work that needs a device. Only one model is in memory at a time."""
    split, tokenizer = held_out_split(job), tuned.tokenizer
    held_out = TokenStore(job.layout.tokens / split)
    if not len(held_out):
        log.warning("No data is held out, so no loss is measured. Set data.test_size.")
    evaluation, probe = evaluation_of(job, tokenizer), drift_probe(job, tokenizer)

    base, cap = cached_base(job, tokenizer), job.settings.evaluate.tokens
    before, theirs = evaluation.measure(base, held_out), log_probs(base, held_out, cap)
    general = probe.ask_base(base) if probe else []
    base.unload()
    after, ours = evaluation.measure(tuned, held_out), log_probs(tuned, held_out, cap)
    if ours is not None and theirs is not None:
        agreeing = partial(agreement, held_out, job.settings.train, base=theirs, cap=cap)
        before = before.model_copy(update={"agreement": agreeing(theirs)})
        after = after.model_copy(update={"agreement": agreeing(ours)})
    more: dict[str, Any] = {"learnt_answers": _learnt_from(job) == "answers"}
    if probe and general:
        more |= {"general": probe.measure(tuned, general), "general_kind": probe.kind}
    tuned.unload()
    return evaluation.pair(after, before, split).model_copy(update=more)


def scored(job: Job, answers: Answers, path: Path) -> Answers:
    """`path` gets the answers first, so that they can be read when a metric fails on one."""
    answers.write(path)
    settings, rows = _settings_of(job), answers.rows
    names = [answers.chosen_metric] if answers.chosen_metric else settings.metrics or []
    sides: list[Findings] = [answers.tuned, answers.base]
    tasks: list[dict[str, dict[str, float]]] = [{}, {}]
    try:
        for name in names if rows else []:
            metric = load_metric(name, "evaluate.metrics", settings.metric_seconds)
            for side, scores in zip(sides, tasks, strict=True):
                scores[name] = {
                    row.key: metric.score(reply.text, row.fields, row.where)
                    for row, reply in zip(rows, side.replies, strict=True)
                }
        if settings.judge and rows:
            judge = Judge(settings.judge, job.layout.shared_answers / "judge")
            wins = tasks[0][JUDGE] = judge.wins(rows, answers.tuned.replies, answers.base.replies)
            tasks[1][JUDGE] = {key: 1 - share for key, share in wins.items()}
    except UserError as error:
        kept = path.relative_to(job.layout.root)
        raise UserError(
            f"{error} The answers are kept in {kept}, and are not generated again."
        ) from None
    tuned, base = (s.model_copy(update={"tasks": t}) for s, t in zip(sides, tasks, strict=True))
    answers = answers.model_copy(update={"tuned": tuned, "base": base})
    answers.write(path)
    return answers


def check_evaluation(job: Job) -> None:
    """Before training: the inputs of the late stages, and each metric on the data's own answers."""
    check_inputs(job.settings)
    settings = job.settings.evaluate
    if not (settings.metrics or settings.judge):
        return
    rows = [e.row for e in evaluation_of(job, load_tokenizer(job.layout.tokenizer)).exercises]
    if not rows:
        raise UserError(
            "evaluate.metrics and evaluate.judge need held-out chats, and there are none. Set "
            "data.test_size. For plain text, remove them and use evaluate.benchmarks."
        )
    for name in settings.metrics or []:
        metric = load_metric(name, "evaluate.metrics", settings.metric_seconds)
        try:
            for row in rows if name in BUILT_IN else rows[:1]:
                metric.score(row.reference or "", row.fields, row.where)
        except UserError as error:
            if name in BUILT_IN:
                raise
            log.warning("%s Training goes on: mending a metric never repeats it.", error)
