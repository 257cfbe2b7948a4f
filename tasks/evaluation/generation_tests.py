"""An experiment's generation tests, ready to be put to a model."""

from typing import Any

from ...training.data.store import TokenStore
from ...training.evaluation.generation.cases import Case, Habits, held_out_cases, own_tests
from ...training.evaluation.generation.suite import GenerationSuite, forbidden_markers
from ..workspace.job import Job
from .cached_models import encoder
from .held_out import learnt_from

# The least room for an answer that is modelled on the data's, and for one in the model's own style.
_TAUGHT_TOKENS, _OWN_TOKENS = 128, 512


def generation_suite(job: Job, tokenizer: Any) -> GenerationSuite:
    layout, settings = job.layout, job.settings.generate
    train = TokenStore(layout.tokens / "train")
    encode, habits = encoder(job, tokenizer), Habits.of(layout.rows, tokenizer)
    room = _room(job, train, habits)
    cases = [Case(test) for test in own_tests(settings)] or held_out_cases(
        layout.rows, tokenizer, encode, train.max_length, room
    )
    markers = forbidden_markers(tokenizer, train, frame=encode("?"))
    return GenerationSuite(
        cases, tokenizer, encode, train.kind, markers, settings, room, habits.repeats
    )


def _room(job: Job, train: TokenStore, habits: Habits) -> int:
    """Tokens for an answer. Nobody chose the held-out prompts, so they never get too few."""
    settings = job.settings.generate
    if settings.max_new_tokens and settings.has_tests:
        return settings.max_new_tokens
    is_taught = train.kind == "text" or (learnt_from(job) == "answers" and not settings.has_tests)
    sampled = job.settings.train.sampling.max_new_tokens if train.learn_from == "prompts" else 0
    least = settings.max_new_tokens or (_TAUGHT_TOKENS if is_taught else _OWN_TOKENS)
    return max(least, habits.room, 2 * sampled)
