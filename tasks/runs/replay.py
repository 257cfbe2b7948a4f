"""`train.replay`: the base model's own answers to general prompts, among the training data."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from ...training.batching.examples import Examples, ImageGroups, answered
from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.errors import UserError
from ...training.evaluation.drift_prompts import replay_prompts
from ...training.loop.setup import Setup
from ...training.models.loading import count_parameters
from ...training.planning.replay_size import (
    REPLAYED_TOKENS,
    ReplaySize,
    default_replay,
    may_get_replay,
)
from ...training.sample import Sample
from ...training.system.locks import file_lock
from ..evaluation.cached_models import cached_base
from ..evaluation.held_out import general_kind, trains_an_assistant
from ..workspace.job import Job

log = logging.getLogger(__name__)

# Sampled, the answers have the base's own distribution. Greedy ones would sharpen it.
_TEMPERATURE = 1.0


class WithReplay(Examples):
    """`count` more examples after the data's own, which cycle through the replayed samples. Each
    epoch starts `stride` further on. `sizes` are those of the first."""

    def __init__(self, own: Examples, replayed: list[Sample], count: int, stride: int) -> None:
        self.own, self.replayed, self.stride = own, replayed, stride
        self.sizes = np.append(own.sizes, np.resize([len(s.ids) for s in replayed], count))
        if own.by_image:  # each replayed sample is alone in its group
            alone = np.arange(len(own), len(self))
            self.by_image = ImageGroups(np.append(own.by_image.of_example, alone))

    def get(self, index: int, epoch: int = 0) -> Any:
        if index < len(self.own):
            return self.own.get(index, epoch)
        return self.replayed[(index - len(self.own) + epoch * self.stride) % len(self.replayed)]


def with_default_replay(job: Job, setup: Setup) -> Setup:
    """At the rate that learns its data best, a general assistant drifts past its own gate."""
    if may_get_replay(job.settings, setup.algorithm, count_parameters) and trains_an_assistant(job):
        return setup.with_recipe(replay=default_replay(len(setup.examples)))
    return setup


def with_replay(job: Job, setup: Setup) -> Examples:
    train, examples = setup.recipe, setup.examples
    model, max_length = job.settings.model, job.settings.data.max_length
    if not train.replay:
        return examples
    if model.from_scratch or general_kind(job) != "chat":
        raise UserError(
            "train.replay needs chats, and a base model that can chat already. Remove it, and "
            "lower train.lr to keep closer to the base."
        )
    count, stride, wanted = ReplaySize.of(train, len(examples))
    log.info("Each epoch replays %d of the base's answers against drift (train.replay).", count)
    base = cached_base(job, load_tokenizer(job.layout.tokenizer))
    # One set for any device, or a run that moved to another would resume with other data.
    base = replace(base, label="Answers to replay", folder=base.folder.with_name("replay"))
    asked = map(base.encode, replay_prompts(wanted))
    prompts = [ids for ids in asked if len(ids) < max_length]
    if not prompts:
        raise UserError(
            f"train.replay: no prompt fits in {max_length} tokens. Raise data.max_length."
        )
    with file_lock(base.folder / ".lock", "Waiting for the answers to replay."):
        answers = base.answers(prompts, REPLAYED_TOKENS, _TEMPERATURE)
    base.unload()
    samples = []
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = answer.ids + [base.tokenizer.eos_token_id] * answer.stopped
        samples.append(answered(prompt, ids[: max_length - len(prompt)]))
    return WithReplay(examples, samples, count, stride)
