"""What an experiment's models are asked on its held-out data, and how the answers are scored."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ...training.data.splits.rows import read_summary
from ...training.data.store import TokenStore
from ...training.data.summary import DataSummary
from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.errors import UserError
from ...training.evaluation.benchmarks.tasks import read_benchmarks
from ...training.evaluation.cached_model import CachedModel
from ...training.evaluation.drift import DriftProbe
from ...training.evaluation.drift_prompts import DRIFT_PROMPTS
from ...training.evaluation.evaluator import Evaluation
from ...training.evaluation.held_out.answer_form import SAMPLED_ROWS, answer_form
from ...training.evaluation.held_out.baselines import FewShot, commonest_answer
from ...training.evaluation.held_out.examples import EvalExample, answer_length, load_examples
from ...training.evaluation.held_out.judge import Judge
from ...training.evaluation.held_out.preferences import agreement, log_probs, with_mistakes
from ...training.evaluation.held_out.task_scores import task_scores
from ...training.evaluation.inputs import check_inputs
from ...training.evaluation.results.answers import Answers, ModelResults, RowScores
from ...training.evaluation.results.metrics import (
    COMMONEST,
    JUDGE,
    WITHOUT_IMAGES,
    AnswerForm,
    Split,
)
from ...training.models.configs import config_of
from ...training.scoring.built_in import suited_metric
from ...training.scoring.metric import load_metric
from ...training.scoring.response import Response
from ...training.settings.evaluation import EvaluateSettings
from ..workspace.job import Job
from .cached_models import cached_base, encoder
from .classification import calibration_examples, labels_of, with_tfidf
from .metric_checks import check_metrics

log = logging.getLogger(__name__)

_MAX_ROWS, _MIN_ROWS = 500, 30
_LONGEST_ANSWER, _LONGEST_UNASKED_ANSWER = 1024, 192  # tokens
# With no metric named, the answers may take this many tokens, or a hundredth of the data's.
_UNASKED_TOKENS = 4096
_REWARDS_OF_FORM = {"accuracy", "exact_match", "valid_json", "json_fields", "tool_call"}


def held_out_split(job: Job) -> Split:
    return "test" if len(TokenStore(job.layout.tokens / "test")) else "validation"


def learnt_from(job: Job) -> str:
    data_has = TokenStore(job.layout.tokens / "train").learn_from
    train = job.settings.train
    as_answers = train.selects_algorithm and train.algorithm.learns_from == "answers"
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
    may_choose &= learnt_from(job) in ("answers", "prompts")  # preferences have their accuracy
    most = (settings.rows or _MAX_ROWS) if asked_for or may_choose else 0
    encode, max_length = encoder(job, tokenizer), job.settings.data.max_length
    asked = load_examples(job.layout.rows, held_out_split(job), encode, max_length, most)
    longest = _LONGEST_ANSWER if asked_for else _LONGEST_UNASKED_ANSWER
    length = settings.max_new_tokens or answer_length(asked, tokenizer, longest)
    sample = _training_sample(job, tokenizer)
    labels = labels_of(job)
    chosen, form = None, "labels" if labels else _taught_form(job, sample)
    if may_choose and asked and all(example.row.reference for example in asked):
        chosen = suited_metric([example.row.fields for example in asked])
        if labels or (form == "labels" and chosen != "multiple_choice"):
            chosen = "accuracy"
    if not (asked_for or settings.rows or labels):
        trained_on = DataSummary.read(job.layout.tokens / "summary.json").splits["train"].tokens
        asked = asked[: max(_MIN_ROWS, max(_UNASKED_TOKENS, trained_on // 100) // length)]
    asked = asked if asked_for or chosen else []
    few_shot = None
    if asked and (chosen or settings.metrics) and not job.settings.model.from_scratch:
        few_shot = FewShot.of(sample, form == "labels", encode, _base_context(job) - length)
    return Evaluation(
        settings, read_benchmarks(settings), asked, length, chosen, form, few_shot, labels
    )


def _training_sample(job: Job, tokenizer: Any) -> list[EvalExample]:
    encode, max_length = encoder(job, tokenizer), job.settings.data.max_length
    return load_examples(job.layout.rows, "train", encode, max_length, SAMPLED_ROWS)


def _taught_form(job: Job, sample: list[EvalExample]) -> AnswerForm | None:
    """A model that answers for itself keeps its own form, unless a reward asks for the data's."""
    if learnt_from(job) == "prompts" and not _REWARDS_OF_FORM & {*job.settings.train.rewards}:
        return None
    return answer_form(sample)


def trains_an_assistant(job: Job) -> bool:
    """Whether a chat model learns answers of no narrow form, so that drift would hold it back."""
    if general_kind(job) != "chat" or labels_of(job):
        return False
    return not _taught_form(job, _training_sample(job, load_tokenizer(job.layout.tokenizer)))


def _base_context(job: Job) -> float:
    config = config_of(job.settings.model, None, None).get_text_config()
    return getattr(config, "max_position_embeddings", None) or math.inf


def drift_probe(job: Job, tokenizer: Any) -> DriftProbe | None:
    """A base that never learnt to chat continues each prompt as plain text."""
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
    """All the work that needs a device. One model is in memory at a time, and `tuned` stays."""
    split, tokenizer = held_out_split(job), tuned.tokenizer
    held_out = TokenStore(job.layout.tokens / split)
    if not len(held_out):
        log.warning("No data is held out, so no loss is measured. Set data.test_size.")
    evaluation, probe = evaluation_of(job, tokenizer), drift_probe(job, tokenizer)

    base, cap = cached_base(job, tokenizer), job.settings.evaluate.tokens
    before, theirs = evaluation.measure(base, held_out), log_probs(base, held_out, cap)
    prompted, general = evaluation.prompted(base), probe.ask_base(base) if probe else []
    base.unload()
    after, ours = evaluation.measure(tuned, held_out), log_probs(tuned, held_out, cap)
    if ours is not None and theirs is not None:
        agreeing = partial(agreement, held_out, job.settings.train, base=theirs, cap=cap)
        before = before.model_copy(update={"agreement": agreeing(theirs)})
        found = with_mistakes(agreeing(ours), job.layout.rows, held_out, cap)
        after = after.model_copy(update={"agreement": found})
    more: dict[str, Any] = {"learnt_answers": learnt_from(job) == "answers"}
    if evaluation.labels:
        validation = calibration_examples(job, tokenizer)
        more["classifier"] = evaluation.classifier_answers(tuned, validation)
    if probe and general:
        more |= {"general": probe.measure(tuned, general), "general_kind": probe.kind}
    answers = evaluation.pair(after, before, prompted, split, job.layout.rows)
    if blind := evaluation.without_images(tuned):
        more["baselines"] = answers.baselines | {WITHOUT_IMAGES: ModelResults(replies=blind)}
    return answers.model_copy(update=more)


def scored(job: Job, answers: Answers, path: Path) -> Answers:
    """`path` gets the answers first, so that they can be read when a metric fails on one."""
    answers.write(path)
    try:
        answers = (
            _judged(job, _with_scores(job, with_tfidf(job, answers))) if answers.rows else answers
        )
    except UserError as error:
        kept = path.relative_to(job.layout.root)
        raise UserError(
            f"{error} The answers are kept in {kept}, and are not generated again."
        ) from None
    answers.write(path)
    return answers


def _with_scores(job: Job, answers: Answers) -> Answers:
    """Each metric's scores for the trained model, its base and the baselines."""
    settings = _settings_of(job)
    sample = _training_sample(job, load_tokenizer(job.layout.tokenizer))
    sides = {"tuned": answers.tuned, "base": answers.base} | answers.baselines
    written = {side: [r.for_metrics for r in found.replies] for side, found in sides.items()}
    tasks: dict[str, dict[str, RowScores]] = defaultdict(dict)
    commonest = {}
    for name in _metric_names(settings, answers.chosen_metric):
        metric = load_metric(name, "evaluate.metrics", settings.metric_seconds)
        given: dict[str, Sequence[Response | str]] = {**written}
        if answer := commonest_answer(sample, metric):
            commonest[name], given[COMMONEST] = answer, [answer] * len(answers.rows)
        scores = task_scores(metric, answers.rows, *given.values())
        for side, rows in zip(given, scores, strict=True):
            tasks[side][name] = rows
    sides |= {
        side: sides.get(side, ModelResults()).model_copy(update={"tasks": scores})
        for side, scores in tasks.items()
    }
    models = {"tuned": sides.pop("tuned"), "base": sides.pop("base")}
    baselines = dict(sorted(sides.items()))
    return answers.model_copy(update=models | {"baselines": baselines, "commonest": commonest})


def _metric_names(settings: EvaluateSettings, chosen: str | None) -> list[str]:
    return [chosen] if chosen else settings.metrics or []


def _judged(job: Job, answers: Answers) -> Answers:
    if not (settings := job.settings.evaluate.judge):
        return answers

    def with_wins(findings: ModelResults, wins: RowScores) -> ModelResults:
        return findings.model_copy(update={"tasks": findings.tasks | {JUDGE: wins}})

    judge = Judge(settings, job.layout.shared_answers / "judge")
    wins = judge.wins(answers.rows, answers.tuned.replies, answers.base.replies)
    losses = {key: 1 - share for key, share in wins.items()}
    sides = {"tuned": with_wins(answers.tuned, wins), "base": with_wins(answers.base, losses)}
    return answers.model_copy(update=sides)


def check_evaluation(job: Job) -> None:
    """Before training: the inputs of the late stages, and each metric on the data's own answers."""
    check_inputs(job.settings)
    given, tokenizer = job.settings.evaluate, load_tokenizer(job.layout.tokenizer)
    if given.judge and read_summary(job.layout.rows).has_images:
        raise UserError(
            "evaluate.judge would not be shown the rows' images. Remove it, and name "
            "evaluate.metrics."
        )
    evaluation = evaluation_of(job, tokenizer)
    if (given.metrics or given.judge) and not evaluation.examples:
        raise UserError(
            "evaluate.metrics and evaluate.judge need held-out chats, and there are none. Set "
            "data.test_size. For plain text, remove them and use evaluate.benchmarks."
        )
    names = _metric_names(evaluation.settings, evaluation.chosen_metric)
    check_metrics(job, tokenizer, names, evaluation.examples, evaluation.max_new_tokens)
