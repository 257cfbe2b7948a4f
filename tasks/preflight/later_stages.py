"""Preflight checks that evaluation and generation will fit, before training is paid for."""

import gc
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ...training.data.store import TokenStore, write_store
from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.display.units import size
from ...training.errors import UserError
from ...training.evaluation.benchmarks.tasks import read_benchmarks
from ...training.evaluation.generation.cases import Prompt, own_tests, spell
from ...training.evaluation.held_out_loss import held_out_losses
from ...training.evaluation.likelihood import encode
from ...training.evaluation.rejection import read_prompts
from ...training.models.configs import config_of
from ...training.models.shape import shape_of, teacher_shape
from ...training.planning.devices import detect_devices, machine_memory
from ...training.planning.footprint import with_footprints
from ...training.planning.placement import Workload
from ...training.planning.plan import Plan
from ...training.records import Inference, Placement
from ...training.sample import Sample
from ...training.sampling.sampler import generate
from ...training.sampling.timing import time_inference
from ...training.settings.hardware import Recompute
from ...training.system.memory import is_out_of_memory
from ..evaluation.cached_models import encoder
from ..evaluation.held_out import held_out_split
from ..evaluation.models import exported_model
from ..workspace.job import Job

_GPU_TRIAL_SAMPLES = 16  # enough to fill a micro-batch of evaluation


def refuse_overlong_inputs(job: Job) -> None:
    """The held-out rows are cut to fit the model, but the user's own prompts are not."""
    settings, prompts = job.settings, list(_own_prompts(job))
    benchmarks = [task for task in read_benchmarks(settings.evaluate) if not task.in_bundle]
    if not (prompts or benchmarks):
        return
    tokenizer = load_tokenizer(job.layout.tokenizer)
    config = config_of(settings.model, len(tokenizer), settings.data.max_length).get_text_config()
    if not (limit := getattr(config, "max_position_embeddings", None)):
        return
    ids_of = encoder(job, tokenizer)
    for where, prompt in prompts:
        if (length := len(ids_of(prompt))) >= limit:
            raise UserError(
                f"{where}: the prompt {spell(prompt)[:40]!r} has {length:,} tokens, which leaves "
                f"no room for an answer: the model reads at most {limit:,}. Shorten or remove it."
            )
    for benchmark in benchmarks:
        options = (option for question in benchmark.questions for option in question.options)
        encode(tokenizer, *max(options, key=lambda option: len(option[1])), limit)


def refuse_too_large(job: Job, placement: Placement) -> None:
    """By the estimate, before loading: a host that runs out of memory raises no error."""
    work, device_bytes = _workload(job), detect_devices(placement.device).memory_bytes
    if (need := work.host_memory(placement, device_bytes)) <= (room := machine_memory()):
        return
    remedy = "a smaller model"
    if work.recompute(placement, device_bytes, work.min_tokens) == Recompute.OFFLOAD:
        remedy = "a lower data.max_length: the longest sample's activations are kept there"
    raise UserError(
        f"Training needs {size(need)} of the host's memory, and this machine has {size(room)}. "
        f"Choose a machine with more memory, or {remedy}."
    )


def with_stage_footprints(job: Job, plan: Plan) -> Plan:
    device_bytes = detect_devices(plan.method.placement.device).memory_bytes
    tokens = int(TokenStore(job.layout.tokens / "train").lengths.sum())
    return with_footprints(plan, job.settings, _workload(job), device_bytes, tokens)


def try_export(job: Job, folder: Path, tokenizer: Any) -> Inference:
    """Load the dry run's export as the later stages will, time it, and give it their worst case."""
    gc.collect()
    load = cache(lambda: exported_model(job, folder))
    text = TokenStore(job.layout.tokens / "train")[0].without_images().ids.tolist()
    try:
        speed = time_inference(load, tokenizer, text)
        _read_longest(job, load(), folder.with_name("longest"))
        if prompts := [encoder(job, tokenizer)(prompt) for _, prompt in _own_prompts(job)]:
            generate(load(), tokenizer, [max(prompts, key=len)], 2)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "Evaluation could not run after training: the dry run's export ran out of memory on "
            "the longest held-out sample or test prompt. Lower data.max_length, shorten that "
            "prompt, or choose a larger GPU."
        ) from error
    return speed


def _read_longest(job: Job, model: Any, scratch: Path) -> None:
    store = TokenStore(job.layout.tokens / held_out_split(job))
    count = 1 if model.device.type == "cpu" else _GPU_TRIAL_SAMPLES
    longest = (store.slice(int(n), 0, store.max_length) for n in np.argsort(-store.lengths)[:count])
    samples = [Sample(sample.ids, sample.ids >= 0) for sample in longest]
    held_out_losses(model, write_store(scratch, samples, "chat", store.max_length))


def _own_prompts(job: Job) -> Iterator[tuple[str, Prompt]]:
    """The user's prompts, each with the file or setting that it comes from."""
    generating, rounds = job.settings.generate, job.settings.rounds
    for place, test in enumerate(own_tests(generating)):
        where = "generate.tests" if place < len(generating.tests) else str(generating.file)
        yield where, test.model_dump()["prompt"]
    if rounds and rounds.prompts:
        yield from ((rounds.prompts, row["prompt"]) for row in read_prompts(rounds.prompts))


def _workload(job: Job) -> Workload:
    settings, store = job.settings, TokenStore(job.layout.tokens / "train")
    shape = shape_of(settings.model, len(load_tokenizer(job.layout.tokenizer)), store.max_length)
    longest = min(store.max_length, int(store.lengths.max(initial=1)))
    teacher, from_scratch = teacher_shape(settings.train), settings.model.from_scratch
    return Workload(settings.hardware, shape, settings.train, longest, teacher, from_scratch)
