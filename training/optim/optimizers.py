"""The optimizer of a run: by name, by class, or one that the caller made."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..distributed.shards import is_sharded
from ..errors import UserError
from ..models.lora import require_bitsandbytes
from ..recipe import Recipe
from .muon import Muon
from .stochastic_rounding import StochasticRounding

OptimizerChoice = Optimizer | Callable[..., Optimizer] | None

_MUON_REFERENCE_WIDTH = 768


class Optimizers:
    """One or more optimizers that step together. The schedule scales each group's own peak lr."""

    def __init__(self, members: list[Optimizer]) -> None:
        self.members = members
        self.groups = [group for member in members for group in member.param_groups]
        self._peaks = [group.setdefault("initial_lr", group["lr"]) for group in self.groups]

    def lr(self, factor: float) -> float:
        return float(self._peaks[0]) * factor

    def step(self, factor: float) -> None:
        for group, peak in zip(self.groups, self._peaks, strict=True):
            group["lr"] = peak * factor
        for member in self.members:
            member.step()

    def reset(self) -> None:
        for member in self.members:
            member.state.clear()


def build_optimizers(model: nn.Module, recipe: Recipe, choice: OptimizerChoice) -> Optimizers:
    if recipe.precision != "pure-bf16":
        return Optimizers(_members(model, recipe, choice))
    if choice is not None:
        raise UserError(
            "precision: pure-bf16 steps one weight at a time, which your own optimizer may not "
            "allow. Name a built-in optimizer, or set precision to auto."
        )
    members = _members(model, recipe, None)
    return Optimizers([StochasticRounding(member, recipe.seed) for member in members])


def _members(model: nn.Module, recipe: Recipe, choice: OptimizerChoice) -> list[Optimizer]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise UserError("The model has no trainable parameter. Unfreeze some.")
    sharded = any(is_sharded(parameter) for parameter in trained)
    if isinstance(choice, Optimizer):
        if sharded:
            raise UserError(
                "Sharding replaces the parameters that this optimizer holds. Pass its class."
            )
        return [choice]
    if choice is None and recipe.optimizer == "muon":
        return _muon_with_adamw(model, trained, recipe)

    groups = _decay_groups(trained, recipe.lr, recipe.weight_decay)
    if choice is not None:
        adam_like = {"betas": recipe.betas, "eps": recipe.eps}
        takes_betas = "betas" in inspect.signature(choice).parameters
        optimizer = choice(groups, lr=recipe.lr, **adam_like if takes_betas else {})
    elif recipe.optimizer == "sgd":
        momentum = recipe.betas[0]
        optimizer = torch.optim.SGD(groups, recipe.lr, momentum, nesterov=momentum > 0)
    elif recipe.optimizer == "adamw-8bit":
        require_bitsandbytes("train.optimizer: adamw-8bit")
        eight_bit = import_module("bitsandbytes.optim").AdamW8bit
        optimizer = eight_bit(groups, recipe.lr, recipe.betas, recipe.eps)
    else:
        optimizer = _adamw(groups, recipe)
    return [optimizer]


def _decay_groups(parameters: list[nn.Parameter], lr: float, decay: float) -> list[dict[str, Any]]:
    """Biases and norms, which have one dimension, do not decay."""
    groups = [
        {"params": [p for p in parameters if p.ndim >= 2], "lr": lr, "weight_decay": decay},
        {"params": [p for p in parameters if p.ndim < 2], "lr": lr, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _adamw(groups: list[dict[str, Any]], recipe: Recipe) -> Optimizer:
    return torch.optim.AdamW(groups, recipe.lr, recipe.betas, recipe.eps, fused=True)


def _muon_with_adamw(model: Any, trained: list[nn.Parameter], recipe: Recipe) -> list[Optimizer]:
    head = model.get_output_embeddings().weight if hasattr(model, "config") else None
    lookups = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    embeddings = [p for p in trained if id(p) in lookups and p is not head]
    matrices = [p for p in trained if p.ndim == 2 and id(p) not in lookups and p is not head]
    placed = {id(parameter) for parameter in embeddings + matrices}
    if not matrices:
        raise UserError("muon found no matrix to train in this model. Use adamw.")

    muon = recipe.muon
    # Only nanochat normalises its embeddings; on any other, their high rate would wreck the model.
    normalised = head is not None and model.config.model_type == "nanochat"
    default_embedding_lr = 0.3 if normalised else muon.head_lr
    embedding_lr = default_embedding_lr if muon.embedding_lr is None else muon.embedding_lr
    scale = 1.0 if head is None else (_MUON_REFERENCE_WIDTH / head.shape[1]) ** 0.5
    groups = [
        *_decay_groups(embeddings, embedding_lr * scale, 0.0),
        *_decay_groups([p for p in trained if id(p) not in placed], muon.head_lr * scale, 0.0),
    ]
    members: list[Optimizer] = [Muon(matrices, recipe.lr, muon.momentum, recipe.weight_decay)]
    return [*members, _adamw(groups, recipe)] if groups else members
