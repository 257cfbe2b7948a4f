"""A plan on paper: an analytic profile for GPUs that are not here, with its assumptions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..batching.order import count_steps
from ..display.units import size
from ..errors import UserError
from ..recipe import searches_lr, settle, validation_tokens
from ..records import Inference, Method, Profile, StepRecord
from ..settings.experiment import Experiment
from ..settings.hardware import Recompute
from .bill import (
    BETWEEN_STAGES_SECONDS,
    NETWORK_BYTES_PER_SECOND,
    InferenceWork,
    estimate_inference,
    stage_seconds,
    with_bill,
)
from .data_size import DataSize
from .devices import Devices, Gpu
from .footprint import with_footprints
from .forecast import forecast, steps_within_budget
from .lr_search import explain_fixed_lr, plan_search
from .memory_estimate import optimizer_bytes, streamed_bytes, trained_itemsize
from .objective_cost import ObjectiveCost
from .placement import EFFICIENT_TOKENS, USABLE_SHARE, Workload, choose
from .plan import Plan
from .remedies import remedies
from .replay_size import REPLAYED_TOKENS, ReplaySize, default_replay, may_get_replay

if TYPE_CHECKING:
    from ..models.shape import ModelShape

TYPICAL_MFU = 0.4
_MFU_RANGE = (0.25, 0.55)
_STATED_MFU_MARGIN = 0.1
_DISK_BYTES_PER_SECOND = 1e9
_HOST_TO_GPU_BYTES_PER_SECOND = 1e10
_START_SECONDS = 60  # imports, compilation and the dry run's warm-up
_UNLIMITED_ROWS = 10**12
_TOKENIZED_PER_SECOND = 2e6
_BYTES_PER_TOKEN = 4
_HELD_OUT_ANSWERS, _ANSWER_TOKENS, _FEW_SHOT_TOKENS = 500, 192, 1024
_REPLAYED_PROMPT_TOKENS = 32
_TESTS, _TEST_TOKENS = 8, 128


@dataclass(frozen=True)
class Rental:
    gpu: Gpu
    gpus: int = 1
    per_machine: int = 8
    mfu: float | None = None  # of the whole run, where the user has measured it
    price: float | None = None  # per GPU-hour, in place of `cost.per_hour`

    @property
    def nodes(self) -> int:
        return math.ceil(self.gpus / self.per_machine)

    @property
    def each_node(self) -> Devices:
        if self.gpus % self.nodes:
            raise UserError(
                f"{self.gpus} GPUs do not fill {self.nodes} machines evenly. Give a multiple of "
                f"{self.per_machine}, or set --gpus-per-machine."
            )
        return Devices("cuda", self.gpu.key, self.gpus // self.nodes, self.gpu.memory_bytes)


def plan_on_paper(
    settings: Experiment,
    shape: "ModelShape",
    data: DataSize | None,
    rental: Rental,
    teacher: "ModelShape | None" = None,
) -> Plan:
    """With no `data`, assume an unlimited supply of full-length blocks."""
    if rental.price:
        cost = settings.cost.model_copy(update={"per_hour": rental.price * rental.gpus})
        settings = settings.model_copy(update={"cost": cost})
    if data and data.max_length:
        settings = settings.with_max_length(data.max_length)
    estimator = _Estimator(settings, shape, data or _unlimited_data(settings), rental, teacher)
    if settings.train.hours or settings.train.dollars:
        steps = steps_within_budget(settings, estimator.profile(steps=0))
    else:
        steps = count_steps(
            estimator.train, estimator.data.samples, estimator.data.tokens, shape.parameters
        )
    lr_fields = estimator.choose_lr(steps)
    plan = forecast(settings, estimator.profile(steps), steps).model_copy(update=lr_fields)
    low, high = estimator.time_range(plan)
    plan = plan.model_copy(
        update={
            "measured": False,
            "passes": plan.passes if data else None,
            "seconds_range": (low, high),
            "dollars_range": (settings.cost.dollars(low), settings.cost.dollars(high)),
            "assumptions": list(estimator.assumptions()),
            "warnings": [*estimator.warnings(), *plan.warnings],
            "fits": estimator.fits,
            "remedies": [] if estimator.fits else estimator.remedies(),
        }
    )
    plan = with_footprints(
        plan, settings, estimator.work, estimator.gpu_bytes, estimator.tokens_read(plan)
    )
    stages = estimator.preparation(plan) | stage_seconds(plan, settings, estimator.later_work())
    return with_bill(plan, settings, stages, sum(stages.values()))


def _unlimited_data(settings: Experiment) -> DataSize:
    train = settings.train
    sized = (
        train.steps or train.tokens or train.tokens_per_parameter or train.hours or train.dollars
    )
    if not sized and (train.passes or not settings.model.from_scratch):
        raise UserError(
            "The run's length follows from the size of the data, which cannot be read here. "
            "State it: --set 'data.size={rows: 100000, tokens_per_row: 500}'."
        )
    length = settings.data.max_length
    origin = (
        "The size of the data is not known, so every sample is taken to be "
        f"{length:,} tokens and none to repeat. Set data.size to correct that."
    )
    return DataSize(_UNLIMITED_ROWS, _UNLIMITED_ROWS * length, math.inf, origin)


class _Estimator:
    def __init__(
        self,
        settings: Experiment,
        shape: "ModelShape",
        data: DataSize,
        rental: Rental,
        teacher: "ModelShape | None",
    ) -> None:
        self.settings, self.shape, self.data, self.rental = settings, shape, data, rental
        self.train = settle(
            settings.train,
            settings.model,
            data.tokens / data.samples,
            data.learn_from,
            examples=data.samples,
            labels=data.labels,
            has_images=data.has_images,
        )
        self.replayed_answers = self._add_replay()
        given = self.data.tokens / self.data.samples
        length, from_scratch = settings.data.max_length, settings.model.from_scratch
        self.work = Workload(settings.hardware, shape, self.train, length, teacher, from_scratch)
        self.placement = choose(self.work, rental.each_node, rental.nodes)
        kv_cache_limit = self.work.kv_cache_limit(self.placement, rental.gpu.memory_bytes)
        self.cost = ObjectiveCost(self.work, given, rental.gpus, kv_cache_limit)
        self.length = self.cost.length
        self.precision = self.work.precision(self.placement)
        self.gpu_bytes = rental.gpu.memory_bytes
        self.fits = self.work.fits(self.placement, self.gpu_bytes)
        self.tokens, self.recomputes = self._micro_batch()
        self.mfu = rental.mfu or TYPICAL_MFU * math.prod(share for share, _ in self._slowdowns())

    def _add_replay(self) -> int:
        """To the recipe and the data. Returns how many answers the base writes for it."""
        settings, data = self.settings, self.data
        qualifies = may_get_replay(settings, self.train.algorithm, lambda _: self.shape.parameters)
        if qualifies and data.trains_an_assistant:
            self.train = self.train.model_copy(update={"replay": default_replay(data.samples)})
        if not self.train.replay or data.samples == _UNLIMITED_ROWS:
            return 0
        samples, _, answers = ReplaySize.of(self.train, data.samples)
        tokens = samples * min(_REPLAYED_PROMPT_TOKENS + REPLAYED_TOKENS, settings.data.max_length)
        self.data = replace(data, samples=data.samples + samples, tokens=data.tokens + tokens)
        return answers

    def profile(self, steps: int) -> Profile:
        shape, cost, batch = self.shape, self.cost, self.train.batch_size
        flops_per_token = shape.flops_per_token(self.length)
        tokens, epoch_tokens = batch * cost.trained_tokens, self.data.samples * cost.trained_tokens
        wanted = validation_tokens(self.settings.validation, self.train, steps, self.length)
        held_out = min(wanted / self.length, self.data.validation_tokens / cost.given)
        checkpoint = trained_itemsize(self.precision) * shape.trainable
        checkpoint += optimizer_bytes(shape, self.train.optimizer or "adamw", self.precision)
        export, inference = self._export_bytes(), self._inference()
        seconds = tokens / self._throughput() + cost.step_seconds(batch, inference)
        step = StepRecord.model_construct(flops=tokens * flops_per_token, seconds=seconds)
        return Profile(
            method=self._method(),
            steps=[step],
            startup_seconds=_START_SECONDS + 2 * shape.parameters / _DISK_BYTES_PER_SECOND,
            validation_seconds=cost.validation_seconds(held_out, inference),
            reference_seconds=cost.reference_seconds(self.data.samples, inference),
            save_seconds=checkpoint / _DISK_BYTES_PER_SECOND / self.rental.nodes,
            export_seconds=export / _DISK_BYTES_PER_SECOND,
            peak_memory_bytes=self._peak_memory(),
            host_memory_bytes=self.work.host_memory(self.placement, self.gpu_bytes),
            checkpoint_bytes=checkpoint,
            export_bytes=export,
            samples=self.data.samples,
            tokens=round(epoch_tokens),
            flops=epoch_tokens * flops_per_token,
            inference=self._later_inference(),
        )

    def choose_lr(self, steps: int) -> dict[str, object]:
        """Take the estimate that a search would start from. Returns the plan's fields about it."""
        train, model, algorithm = self.settings.train, self.settings.model, self.train.algorithm
        if not searches_lr(train, model, algorithm):
            return {"lr_reason": explain_fixed_lr(train, algorithm)}
        tokens, profile = self.data.validation_tokens, self.profile(steps)
        held_out = tokens / self.length, tokens
        search = plan_search(self.train, model, profile.method, steps, self.length, held_out)
        self.train = self.train.model_copy(update={"lr": search.estimate})
        trials = search.max_seconds([], profile.steps[0].seconds)
        seconds = trials and trials + profile.startup_seconds
        return {"lr_reason": search.explain([]), "lr_search_seconds": seconds}

    def tokens_read(self, plan: Plan) -> int:
        return plan.tokens if self.data.samples == _UNLIMITED_ROWS else self.data.tokens

    def preparation(self, plan: Plan) -> dict[str, float]:
        """The stages before training. The dry run's steps count as training's first."""
        tokens = self.tokens_read(plan)
        weights = 0 if self.settings.model.from_scratch else 2 * self.shape.parameters
        weights += 2 * self.work.teacher.parameters if self.work.teacher else 0
        profile = self.profile(plan.steps)
        trials = profile.validation_seconds + 2 * profile.save_seconds + profile.export_seconds
        written = self.replayed_answers * REPLAYED_TOKENS
        trials += InferenceWork(0, written, written // 64).seconds(self._inference())
        seconds = {
            "download": (_BYTES_PER_TOKEN * tokens + weights) / NETWORK_BYTES_PER_SECOND,
            "tokenize": tokens / _TOKENIZED_PER_SECOND,
            "dry_run": profile.startup_seconds + trials + plan.lr_search_seconds,
        }
        return {stage: own + BETWEEN_STAGES_SECONDS for stage, own in seconds.items()}

    def later_work(self) -> dict[str, InferenceWork]:
        """The inference of the later stages, on the model and its base, without benchmarks."""
        evaluate, generate = self.settings.evaluate, self.settings.generate
        read = round(min(evaluate.tokens, self.data.validation_tokens))
        answers = 0 if self.settings.model.from_scratch else _HELD_OUT_ANSWERS
        # The base answers twice: the second time with a few training rows in its prompt.
        written, read = 3 * answers * _ANSWER_TOKENS, 2 * read + answers * _FEW_SHOT_TOKENS
        longest = generate.max_new_tokens or _TEST_TOKENS
        tests = InferenceWork(0, 2 * _TESTS * longest, 2 * longest)
        return {"evaluate": InferenceWork(read, written, written // 64), "generate": tests}

    def time_range(self, plan: Plan) -> tuple[float, float]:
        computing = plan.training_seconds + plan.validation_seconds
        if self.rental.mfu:
            factors = (1 - _STATED_MFU_MARGIN, 1 + _STATED_MFU_MARGIN)
        else:
            factors = (TYPICAL_MFU / _MFU_RANGE[1], TYPICAL_MFU / _MFU_RANGE[0])
        low, high = (plan.seconds + (factor - 1) * computing for factor in factors)
        return low, high

    def assumptions(self) -> Iterator[str]:
        yield self.data.origin
        if self.replayed_answers:
            yield f"Each replayed answer has {REPLAYED_TOKENS} tokens (train.replay)."
        gpu, low, high = self.rental.gpu, *_MFU_RANGE
        peak = f"{gpu.teraflops:g} TFLOP/s in bf16"
        if self.rental.mfu:
            yield f"The GPUs reach {self.mfu:.0%} of their peak ({peak}), as --mfu says."
        else:
            less = "".join(f", less {1 - share:.0%} for {why}" for share, why in self._slowdowns())
            yield (
                f"One GPU reaches {TYPICAL_MFU:.0%} of its peak ({peak}){less}. The range is for "
                f"{low:.0%} to {high:.0%}; give --mfu if you have measured it."
            )
        yield from self.cost.assumptions(self._inference())
        if self.tokens < EFFICIENT_TOKENS.start and not self.rental.mfu:
            yield "Micro-batches this small leave a GPU idle, so expect less than that."
        yield (
            f"Memory is worked out from the dimensions of the model's {self.shape.parameters:,} "
            f"parameters, and {USABLE_SHARE:.0%} of the card can be used."
        )
        yield (
            "Validation reads tokens twice as fast as training. The disk writes 1 GB/s, saves "
            "block training, and starting takes a minute."
        )
        yield (
            f"The network moves {NETWORK_BYTES_PER_SECOND / 1e6:g} MB/s, and "
            f"{_TOKENIZED_PER_SECOND:,.0f} tokens are tokenized a second. "
            "Benchmarks are not counted."
        )

    def warnings(self) -> Iterator[str]:
        if self.train.word_dropout and (self.data.has_images or not self.data.labels):
            yield "train.word_dropout is for a classifier of texts. A run on other data refuses it."
        if streamed := streamed_bytes(self.shape, self.gpu_bytes):
            yield (
                f"The stages after training use one GPU, which does not hold this model. They copy "
                f"{size(streamed)} from the host for every token that they generate, which is slow."
            )

    def remedies(self) -> list[str]:
        return remedies(self.work, self.settings.model, self.rental.each_node, self.rental.nodes)

    def _throughput(self) -> float:
        """Training tokens per second, on all GPUs together."""
        return self.mfu * (self._method().peak_flops or 0) / self.shape.flops_per_token(self.length)

    def _inference(self) -> Inference:
        return estimate_inference(self._throughput() / self.rental.gpus, self._export_bytes())

    def _later_inference(self) -> Inference:
        """Every forward pass first copies the layers that the GPU does not hold."""
        own = self._inference()
        copying = streamed_bytes(self.shape, self.gpu_bytes) / _HOST_TO_GPU_BYTES_PER_SECOND
        return own.model_copy(update={"step_seconds": own.step_seconds + copying})

    def _export_bytes(self) -> int:
        shape, lora = self.shape, self.settings.model.lora
        exported = shape.trainable if lora and lora.export == "adapter" else shape.parameters
        return exported * (2 if self.precision.endswith("bf16") else 4)

    def _method(self) -> Method:
        peak = self.rental.gpu.peak_flops(self.precision)
        if peak is None:
            raise UserError(
                "A plan on paper knows no GPU's peak in fp32. Set train.precision=auto."
            )
        return Method(
            placement=self.placement,
            objective=self.train.objective,
            lr=self.train.lr,
            batch_size=self.train.batch_size,
            passes=self.train.passes,
            replay=self.train.replay,
            word_dropout=self.train.word_dropout,
            precision=self.precision,
            fast_path=self.settings.hardware.fast_path,
            attention="flash",
            micro_batch_tokens=self.tokens,
            parameters=self.shape.parameters,
            trainable_parameters=self.shape.trainable,
            peak_flops=peak * self.rental.gpus,
        )

    def _micro_batch(self) -> tuple[int, Recompute]:
        """The tokens of the usual micro-batch, and what it recomputes."""
        hardware, least = self.settings.hardware, math.ceil(self.length)
        budget, _ = self.work.gpu_budget(self.placement, self.rental.gpu.memory_bytes)
        share = math.ceil(self.train.batch_size / self.rental.gpus) * self.cost.group_size
        samples = min(share, hardware.micro_batch_size or share)
        tokens = max(least, min(samples * least, hardware.micro_batch_tokens or budget))
        return tokens, self.work.recompute(self.placement, self.gpu_bytes, tokens)

    def _memory(self, tokens: int, checkpointing: Recompute) -> int:
        return self.work.memory(self.placement, tokens, checkpointing, self.gpu_bytes).total

    def _peak_memory(self) -> int:
        longest = self.work.min_memory(self.placement, self.gpu_bytes)
        return max(longest, self._memory(self.tokens, self.recomputes))

    def _slowdowns(self) -> Iterator[tuple[float, str]]:
        placement = self.placement
        if placement.devices > 1:
            yield (0.95, "DDP") if placement.strategy == "ddp" else (0.9, "sharding")
        if placement.nodes > 1:
            yield 0.8 if placement.strategy == "full" else 0.9, "a fast network between machines"
        if placement.offload:
            yield 0.4, "CPU offload"
        if self.recomputes:
            yield 0.75 if self.recomputes == Recompute.LAYERS else 0.65, self.recomputes.description
        if self.shape.quantized:
            yield 0.7, "4-bit weights"
