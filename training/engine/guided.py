"""A language model under an objective that compares its logits with a frozen model's."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..forward.attention import PackedAttention
from ..objectives.protocol import Loss, Objective, Scores
from ..objectives.sampled import GuidedObjective
from .language import LanguageModelWithLoss
from .model_with_loss import Batch

# Logits in one chunk. Autograd keeps several tensors of this size for as long as a chunk lasts.
_CHUNK_ELEMENTS = {"cpu": 2**23, "cuda": 2**26}


class _Predictions(NamedTuple):
    states: Tensor  # one row a target
    to_logits: Callable[[Tensor], Tensor]
    targets: Tensor
    router_loss: Tensor | None = None


class GuidedModelWithLoss(LanguageModelWithLoss):
    """Logits exist a chunk at a time, and the backward pass computes them again."""

    guide: LanguageModelWithLoss | None = None

    def follow(self, guide: LanguageModelWithLoss) -> None:
        """The guide is no submodule, so it is never trained, sharded or saved."""
        vars(self)["guide"] = guide.eval()

    def collate(self, examples: Sequence[Any], objective: Objective | None = None) -> Batch:
        batch = super().collate(examples, objective)
        if not isinstance(batch.objective, GuidedObjective):
            return batch
        if self.guide is None:
            return batch._replace(inputs=[batch.inputs])
        guiding = self.guide.collate(examples, batch.objective)  # it may take the other path
        forward_flops = guiding.flops / 2  # a frozen model's count is for both directions
        return batch._replace(
            inputs=[batch.inputs, guiding.inputs], flops=batch.flops + forward_flops
        )

    def forward(self, batch: Batch) -> Loss:
        objective = batch.objective
        if not isinstance(objective, GuidedObjective):
            return super().forward(batch)
        models = []
        if self.guide:
            with torch.no_grad(), self.guide.engaged():
                models.append(_predictions(self.guide, batch.inputs[1]))
        models.insert(0, own := _predictions(self, batch.inputs[0]))
        # Two models with the same tokens may still pad their vocabularies differently.
        vocabulary = min(self.shape.vocab, (self.guide or self).shape.vocab)

        def score(targets: Tensor, *states: Tensor) -> Tensor:
            logits = (model.to_logits(part) for model, part in zip(models, states, strict=True))
            temperature = objective.recipe.sampling.temperature
            first, *rest = ((x[:, :vocabulary] / temperature).log_softmax(-1) for x in logits)
            return objective.score(first, rest[0] if rest else None, targets)

        rows = max(1, _CHUNK_ELEMENTS[own.states.device.type] // vocabulary)
        chunks = zip(own.targets.split(rows), *(m.states.split(rows) for m in models), strict=True)
        scored: list[Any] = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks]
        samples = (sample for example in batch.examples for sample in objective.sequences(example))
        counts = [int(sample.mask[1:].sum()) for sample in samples]
        loss = objective.loss(Scores(batch.examples, torch.cat(scored), counts, batch.survey))
        if own.router_loss is None or math.isinf(batch.weight):  # a step with nothing to learn
            return loss
        return loss._replace(summed=loss.summed + own.router_loss * batch.weight)


def _predictions(module: LanguageModelWithLoss, inputs: Any) -> _Predictions:
    if module.kernel is None:
        given = {key: inputs[key] for key in ("input_ids", "attention_mask")}
        output = module.model(**given, use_cache=False)
        logits = output.logits.flatten(0, 1)[inputs["predictors"]]
        return _Predictions(logits, Tensor.float, inputs["targets"], module.router_loss(output))
    hidden = module.causal.base_model(
        input_ids=inputs.ids,
        position_ids=inputs.positions,
        use_cache=False,
        packed=PackedAttention(module.kernel, inputs.boundaries),
    ).last_hidden_state
    states = hidden.squeeze(0).index_select(0, inputs.predictors)
    return _Predictions(states, partial(_logits, module), inputs.targets)


def _logits(module: LanguageModelWithLoss, states: Tensor) -> Tensor:
    logits, head = module.causal.get_output_embeddings()(states).float(), module.head
    logits = logits if head.scale == 1 else logits * head.scale
    return (logits / head.softcap).tanh() * head.softcap if head.softcap else logits
