"""An experiment's generation tests, ready to be put to a model."""

from typing import Any

from ...training.data.store import TokenStore
from ...training.generation.cases import Case, held_out_cases, own_tests
from ...training.generation.examination import Examination, forbidden_markers
from ..workspace.job import Job
from .cached_models import encoder


def examination_of(job: Job, tokenizer: Any) -> Examination:
    layout, settings = job.layout, job.settings.generate
    train = TokenStore(layout.tokens / "train")
    encode = encoder(job, tokenizer)
    cases = [Case(test) for test in own_tests(settings)] or held_out_cases(
        layout.rows, tokenizer, encode, train.max_length, settings.max_new_tokens
    )
    markers = forbidden_markers(tokenizer, train, frame=encode("?"))
    return Examination(cases, tokenizer, encode, train.kind, markers, settings)
