"""Any transformers causal model under an algorithm: packed if it can be, else padded."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..algorithms.base import Algorithm, CrossEntropy, Loss, Scores
from ..models.compiling import Compiled
from ..models.layers import Forwards, swapped
from ..models.lora import without_adapter_shell
from ..models.shape import ModelShape
from ..sample import Sample
from ..settings.hardware import Recompute
from ..system.internals import use_attention, use_experts
from . import experts
from .attention import IMPLEMENTATION, Kernel, PackedAttention
from .head import Head, Predictions, reduce_distributions
from .images import showing_images
from .model import Batch, ModelWithLoss
from .packing import Pack, Padded, pack, pad

_ROUTER_WEIGHT_KEYS = ("router_aux_loss_coef", "aux_loss_coef")


class Inputs(NamedTuple):
    """The tensors of a micro-batch."""

    tokens: Pack | Padded
    reference_tokens: Pack | Padded | None  # the reference model may take the other path
    others: Mapping[str, Tensor]  # `Sample.inputs`
    values: Mapping[str, Tensor]  # `Sample.values`, at the targets


class LanguageModelWithLoss(ModelWithLoss):
    """Starts on the padded path. `choose_path` moves it to the packed one, after a trial."""

    reference: "LanguageModelWithLoss | None" = None
    casts_experts = False

    def __init__(
        self, model: nn.Module, algorithm: Algorithm | None = None, neftune: float = 0.0
    ) -> None:
        super().__init__(model)
        self.algorithm, self.neftune = algorithm or CrossEntropy(), neftune
        if not self.algorithm.keeps_dropout:
            _turn_off_dropout(model)
        self.shape = ModelShape.of(model)
        self.head = Head.of(self.causal.config.get_text_config())
        self.kernel: Kernel | None = None
        self.lean: Forwards = {}
        self.share_prefix = False
        self.last_attention: PackedAttention | None = None

    @property
    def causal(self) -> Any:
        return without_adapter_shell(self.model)

    def set_reference(self, reference: "LanguageModelWithLoss") -> None:
        """It is not registered as a submodule, so it is never trained, sharded or saved."""
        vars(self)["reference"] = reference.eval()

    def shares_prefixes(self, samples: Sequence[Sample]) -> bool:
        """Equal ids may stand for different things where samples have other inputs."""
        return bool(self.kernel) and self.share_prefix and not any(s.inputs for s in samples)

    def collate(self, examples: Sequence[Any], algorithm: Algorithm | None = None) -> Batch:
        algorithm = algorithm or self.algorithm
        samples = [sample for example in examples for sample in algorithm.sequences(example)]
        (tokens, count, flops), reference_tokens = self._lay_out(samples), None
        if self.reference and algorithm.needs_reference:
            reference_tokens, _, both_directions = self.reference._lay_out(samples)
            flops += both_directions / 2
        others = {
            name: _concatenated([s.inputs[name] for s in samples if name in s.inputs])
            for name in dict.fromkeys(name for sample in samples for name in sample.inputs)
        }
        values = {
            name: _concatenated([s.at_targets(s.values[name]) for s in samples]).float()
            for name in samples[0].values
        }
        inputs = Inputs(tokens, reference_tokens, others, values)
        weight = sum(map(algorithm.weight, examples))
        return Batch(inputs, weight, flops, count, examples, algorithm)

    def forward(self, batch: Batch) -> Loss:
        algorithm, inputs, frozen = batch.algorithm or self.algorithm, batch.inputs, None
        if self.reference and inputs.reference_tokens is not None:
            tiles = self.reference.recompute_without_gradients(batch.tokens)
            with torch.no_grad(), self.reference.patched(tiles):
                frozen, _ = self.reference._predict(inputs.reference_tokens, inputs.others)
        samples = [sample for each in batch.examples for sample in algorithm.sequences(each)]
        with (
            self._noisy_embeddings(inputs.tokens),
            showing_images(self.causal, samples, inputs.tokens),
        ):
            own, router_loss = self._predict(inputs.tokens, inputs.others)

        temperature, ref_log_probs = algorithm.logit_temperature, None
        if algorithm.needs_distributions:
            log_probs = reduce_distributions(algorithm.per_token, own, frozen, temperature)
        else:
            if frozen:
                with torch.no_grad():
                    ref_log_probs = frozen.log_probs(temperature)
            factor = batch.factor if algorithm.is_cross_entropy else None
            log_probs = own.log_probs(temperature, slope=None if factor is None else -factor)

        counts = [sample.target_count for sample in samples]
        loss = algorithm.loss(
            Scores(batch.examples, log_probs, counts, ref_log_probs, inputs.values, batch.prepass)
        )
        if router_loss is None:
            return loss
        return loss._replace(summed=loss.summed + router_loss * batch.weight)

    def compile_layers(self, on: bool = True) -> None:
        super().compile_layers(on)
        self.head.compile(on)

    def freeze_graphs(self) -> None:
        """From now on, nothing more is compiled."""
        for function in (*self.layers.compiled, self.head.score):
            if isinstance(function, Compiled):
                function.frozen = True

    @contextmanager
    def patched(self, recompute: Recompute = Recompute.NOTHING) -> Iterator[None]:
        config = self.causal.config.get_text_config()
        attention = use_attention(config, IMPLEMENTATION) if self.kernel else nullcontext()
        cast = use_experts(config, experts.IMPLEMENTATION) if self.casts_experts else nullcontext()
        # The compiler chooses for itself what to keep, and tiles keep nothing.
        lean = {} if self.compiled or recompute >= Recompute.TILES else self.lean
        with attention, cast, super().patched(recompute), swapped(lean):
            yield

    def _lay_out(self, samples: Sequence[Sample]) -> tuple[Pack | Padded, int, float]:
        """With the number of tokens that pass through the layers, and their FLOPs."""
        if self.kernel is None:
            lengths = np.array([len(sample.ids) for sample in samples])
            count = int(lengths.sum())
            return pad(samples), count, self.shape.flops(count, count, lengths)
        packed = pack(samples, self.shares_prefixes(samples))
        count, bounds = packed.ids.shape[1], packed.boundaries
        flops = self.shape.flops(count, len(packed.targets), bounds.lengths)
        return packed, count, flops - self.shape.attention_flops(bounds.shared)

    def _predict(
        self, tokens: Pack | Padded, others: Mapping[str, Tensor]
    ) -> tuple[Predictions, Tensor | None]:
        """Also gives the router's auxiliary loss. A model that has one takes the padded path."""
        if isinstance(tokens, Padded):
            output = self.model(
                input_ids=tokens.ids,
                attention_mask=tokens.attention_mask,
                use_cache=False,
                **others,
            )
            logits = output.logits.flatten(0, 1).index_select(0, tokens.predictors)
            return Predictions(logits, tokens.targets, self.shape.vocab), self._router_loss(output)
        assert self.kernel
        self.last_attention = PackedAttention(self.kernel, tokens.boundaries)
        hidden = self.causal.base_model(
            input_ids=tokens.ids,
            position_ids=tokens.positions,
            use_cache=False,
            packed=self.last_attention,
            **others,
        ).last_hidden_state
        states = hidden.squeeze(0).index_select(0, tokens.predictors)
        head = self.head, self.causal.get_output_embeddings()
        return Predictions(states, tokens.targets, self.shape.vocab, head), None

    def _router_loss(self, output: Any) -> Tensor | None:
        """It is part of training, and not of validation."""
        balance = getattr(output, "aux_loss", None)
        if not (self.training and isinstance(balance, Tensor)):
            return None
        holders = self.causal, self.causal.config.get_text_config()
        weights = (getattr(holder, key, 0) for holder in holders for key in _ROUTER_WEIGHT_KEYS)
        return balance * next(filter(None, weights), 0)

    def _noisy_embeddings(self, tokens: Pack | Padded) -> ExitStack:
        """NEFTune: uniform noise within alpha / sqrt(length x width), by each sample's length."""
        stack = ExitStack()
        if not (self.neftune and self.training):
            return stack
        if isinstance(tokens, Pack):
            sizes = tokens.boundaries.offsets.diff()
            lengths = sizes.repeat_interleave(sizes, output_size=tokens.ids.shape[1])[None]
        else:
            lengths = tokens.attention_mask.sum(1, keepdim=True)

        def add_noise(_module: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
            bound = self.neftune / math.sqrt(embedded.shape[-1]) * lengths[..., None].rsqrt()
            return embedded + (torch.empty_like(embedded).uniform_(-1, 1) * bound).to(embedded)

        stack.callback(self.causal.get_input_embeddings().register_forward_hook(add_noise).remove)
        return stack


def _concatenated(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))


def _turn_off_dropout(model: nn.Module) -> None:
    """An adapter's own dropout stays as it was set."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for key, value in list(vars(module).items()):
            if "dropout" in key and isinstance(value, float):
                setattr(module, key, 0.0)
