"""Distillation (arXiv 2306.13649): match the teacher's distribution at each token of an answer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

from ..settings.section import Section, setting
from .base import Algorithm, Loss, Objective, Scores, post_training_lr
from .on_policy import OnPolicy, SamplingSettings

if TYPE_CHECKING:
    from torch import Tensor

    from ..settings.model import ModelSettings
    from ..settings.train import TrainSettings


class DistillSettings(Section):
    """Where the student is compared with its teacher, and how."""

    answers: Literal["student", "data"] = setting(
        "student", "Compare on answers that the student samples, or on those in the data."
    )
    reverse: float = setting(
        1.0,
        "1 is the reverse KL divergence and 0 the forward one. A value between them gives the "
        "generalised Jensen-Shannon divergence.",
        ge=0,
        le=1,
    )


class TeacherKeys(Section):
    teacher: str | None = setting(None, "The Hub id or folder of the model that distill imitates.")
    teacher_revision: str | None = setting(
        None, "The teacher's branch, tag or commit on the Hub. By default main, as first used."
    )


class DistillKeys(Section):
    distill: DistillSettings = setting(DistillSettings(), "More settings for `objective: distill`.")


class Distill(Algorithm):
    name = "distill"
    train_keys = ("teacher", "teacher_revision", "distill", "sampling")
    implied_by = "teacher"
    needs_reference = needs_distributions = imitates_answers = True

    @classmethod
    def of(cls, train: TrainSettings) -> Algorithm:
        kind = _OnSampledAnswers if train.distill.answers == "student" else _OnStoredAnswers
        return kind().configure(train)

    def settings_error(self) -> str | None:
        if not self.train.teacher:
            return "teacher is not set, and distill needs one: name a Hub id or a folder"
        if self.train.neftune:
            return "neftune would add noise to the logits that distill compares: drop it"
        return super().settings_error()

    def defaults(self, model: ModelSettings | None) -> dict[str, Any]:
        default = Algorithm.defaults(self, model)
        return (
            default if model and model.from_scratch else default | {"lr": post_training_lr(model)}
        )

    def per_token(self, log_probs: Tensor, ref_log_probs: Tensor | None, targets: Tensor) -> Tensor:
        """The divergence at each target."""
        assert ref_log_probs is not None
        student, teacher, share = log_probs, ref_log_probs, self.train.distill.reverse
        if share in (0, 1):
            return _kl(student, teacher) if share else _kl(teacher, student)
        mixture = (student + math.log1p(-share)).logaddexp(teacher + math.log(share))
        return share * _kl(teacher, mixture) + (1 - share) * _kl(student, mixture)

    def loss(self, scores: Scores) -> Loss:
        return Loss(scores.log_probs.sum())


class _OnSampledAnswers(Distill, OnPolicy):
    def defaults(self, model: ModelSettings | None) -> dict[str, Any]:
        return super().defaults(model) | {"sampling": {"group_size": 1}}


class _OnStoredAnswers(Distill, Objective):
    fixed_lr_reason = None
    useful_epochs = 4

    def settings_error(self) -> str | None:
        sampling = self.train.sampling
        if sampling != SamplingSettings(temperature=sampling.temperature):
            return "sampling has only a temperature with distill.answers: data"
        return super().settings_error()


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)
