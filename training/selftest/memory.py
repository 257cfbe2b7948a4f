"""Checks of the paths that save memory, with small random models."""

from typing import Any

import torch
from torch import Tensor

from ..models.weights import cast_weights
from ..records import Method
from ..settings.hardware import TILE_TOKENS
from .checks import plain_loss
from .machine import CheckFailed, Machine, Skip, relative_error, within
from .random_runs import PLAIN_SGD, random_chats, random_model, store_of, trainer_for, weights_of


def long_context(machine: Machine) -> str:
    """A sample of several tiles, with its activations offloaded, against a plain step."""
    length = 2 * TILE_TOKENS + 100 if machine.has_gpu else 300
    chats = random_chats([length])

    def weight_change(checkpointing: str) -> Tensor:
        model, hardware = random_model(), {"activation_checkpointing": checkpointing}
        trainer = trainer_for(
            model, store_of(chats, machine.scratch), lr=1, hardware=hardware, **PLAIN_SGD
        )
        trainer.engine.module.tile_tokens = min(TILE_TOKENS, length // 2)
        _require_no_fallback(trainer.train().method)
        return weights_of(random_model()) - weights_of(model)

    return machine.close("the gradients differ", weight_change("offload"), weight_change("off"))


def pure_bf16(machine: Machine) -> str:
    """Updates that are far below a bf16 step must add up to those of fp32 weights."""
    if machine.precision.name == "fp16":
        raise Skip("it needs an Ampere or later GPU")

    def weight_change(precision: str) -> Tensor:
        model = cast_weights(cast_weights(random_model(), torch.bfloat16), torch.float32)
        start, run = weights_of(model), {"steps": 3, "lr": 1e-5, "precision": precision}
        trainer_for(model, store_of(random_chats([24]), machine.scratch), **run).train()
        return weights_of(model) - start

    found, expected = weight_change("pure-bf16"), weight_change("auto")
    share = float(found @ expected / (expected @ expected))  # rounding noise is orthogonal to it
    return within("the mean update differs", abs(share - 1), 5e-2)


def experts(machine: Machine) -> str:
    """Grouped products in half precision, against a loop over the experts in fp32."""
    config: dict[str, Any] = {
        "num_experts": 4,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 64,
    }
    chats = random_chats([50, 23, 64])
    model = random_model("qwen3_moe", **config)  # all are active, so no routing is a near tie
    plain = random_model("qwen3_moe", experts_implementation="eager", **config)
    plain_loss(plain, chats).backward()
    run = {"lr": 1, "precision": "auto" if machine.has_gpu else "bf16"} | PLAIN_SGD
    trainer = trainer_for(
        model, store_of(chats, machine.scratch), hardware={"compile": "auto"}, **run
    )
    _require_no_fallback(trainer.train().method)
    gradients = torch.cat([weight.grad.flatten() for weight in plain.parameters()])
    error = relative_error(weights_of(plain) - weights_of(model), gradients)
    return within("the gradients differ", error, 5e-2)


MEMORY = {check.__name__: check for check in (long_context, pure_bf16, experts)}


def _require_no_fallback(method: Method) -> None:
    if method.fallbacks:
        raise CheckFailed(" ".join(method.fallbacks).rstrip("."))
