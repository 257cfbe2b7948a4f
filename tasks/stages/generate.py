"""The generate stage: test the answers of both models, and sample for rejection sampling."""

import json
import logging
from pathlib import Path

from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.disk.files import write_atomically
from ...training.display.units import number
from ...training.evaluation.cached_model import CachedModel
from ...training.evaluation.generation.cases import seen_in_training, spell
from ...training.evaluation.generation.results import GenerationOutcome, Generations, Round
from ...training.evaluation.generation.suite import GenerationSuite
from ...training.evaluation.rejection import Sampling, draw_prompts, keep_best, summarise
from ...training.scoring.metric import load_metric
from ..evaluation.cached_models import cached_base, cached_export
from ..evaluation.generation_tests import generation_suite
from ..evaluation.results import export_digest
from ..launch.dispatch import launch_on_one_device
from ..workspace.job import Job

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    launch_on_one_device(job, "generate", _generate)


def _generate(job: Job) -> None:
    layout, settings = job.layout, job.settings.generate
    suite = generation_suite(job, load_tokenizer(layout.tokenizer))
    cases = suite.cases
    model = cached_export(job, suite.tokenizer)
    tuned = suite.run(model)
    rounds = _sample_round(job, model, suite)
    model.unload()
    base = suite.run(cached_base(job, suite.tokenizer))

    seen = seen_in_training(layout.rows, [case.prompt for case in cases])
    if any(seen):
        log.warning("%d of the %d test prompts are in the training data.", sum(seen), len(seen))
    results = Generations(
        export=export_digest(layout),
        total=len(cases),
        passed=sum(attempt.passed for attempt in tuned),
        base_passed=sum(attempt.passed for attempt in base),
        held_out=not settings.has_tests,
        max_new_tokens=suite.max_new_tokens,
        tests=[
            GenerationOutcome(
                prompt=spell(case.prompt),
                reference=case.reference,
                seen_in_training=known,
                base=before,
                tuned=after,
            )
            for case, known, before, after in zip(cases, seen, base, tuned, strict=True)
        ],
        rounds=rounds,
    )
    results.write(layout.generations)
    log.info(
        "%d of %d tests pass (base model: %d)", results.passed, results.total, results.base_passed
    )


def _sample_round(job: Job, model: CachedModel, suite: GenerationSuite) -> list[Round]:
    """Write the answers that the next round trains on, and return every round so far."""
    layout, settings, kind = job.layout, job.settings.rounds, suite.kind
    if not settings:
        write_atomically(layout.samples, "")
        return []
    earlier = Generations.read(Path(settings.after)).rounds if settings.after else []
    rows = draw_prompts(settings, len(earlier), kind)
    valid = Sampling(
        model=model.model,
        tokenizer=suite.tokenizer,
        weights_digest=export_digest(layout),
        encode=suite.encode,
        scorer=load_metric(settings.scorer, "rounds.scorer"),
        settings=settings,
        number=len(earlier),
        folder=layout.state / "sampling",
    ).valid_candidates(rows)
    kept = keep_best(valid, settings.min_reward)
    lines = (json.dumps(candidate.as_row(kind), ensure_ascii=False) + "\n" for candidate in kept)
    write_atomically(layout.samples, "".join(lines))
    latest = summarise(len(earlier), len(rows) * settings.candidates, valid, kept)
    log.info("Mean reward %s; %d answers kept", number(latest.mean_reward), latest.kept)
    return [*earlier, latest]
