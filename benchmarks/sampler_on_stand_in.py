"""What a sampled token costs the host, and how many long answers the KV cache holds.

    make stand-in
    tests/stand_in/run h100 python benchmarks/sampler_on_stand_in.py

The models have real shapes and empty weights, and every answer runs to its limit. The stand-in
computes nothing, so this says nothing of a GPU's speed. Each line printed is JSON.
"""

import gc
import json
import time
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config

from fournee.training.models.lora import add_adapter
from fournee.training.models.shape import ModelShape
from fournee.training.planning.placement import Workload
from fournee.training.records import Placement
from fournee.training.sampling.requests import Request
from fournee.training.sampling.sampler import check_sampler, complete
from fournee.training.settings.hardware import HardwareSettings
from fournee.training.settings.model import LoraSettings
from fournee.training.settings.train import TrainSettings
from tests.stand_in.card import Counts

_PROMPTS, _GROUP_SIZE, _PROMPT_TOKENS = 32, 8, 128
_SHORT, _MEDIUM, _LONG = 256, 768, 4096  # tokens in an answer
_SHARED: dict[str, Any] = {"num_key_value_heads": 8, "head_dim": 128}
_QWEN3_1_7B = Qwen3Config(
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=28,
    num_attention_heads=16,
    tie_word_embeddings=True,
    **_SHARED,
)
_LLAMA3_8B = LlamaConfig(
    vocab_size=128256, intermediate_size=14336, max_position_embeddings=8192, **_SHARED
)


def main() -> None:
    for name, config, lora in ("1.7B", _QWEN3_1_7B, None), ("8B, LoRA", _LLAMA3_8B, LoraSettings()):
        with torch.autocast("cuda", torch.bfloat16, enabled=bool(lora)):  # as GRPO samples
            print(json.dumps({"model": name} | measure(empty_model(config, lora), bool(lora))))
        gc.collect()


def empty_model(config: Any, lora: LoraSettings | None) -> Any:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = add_adapter(model, lora) if lora else model
    model.to_empty(device="cuda").tie_weights()
    return model


def measure(model: Any, in_grpo: bool) -> dict[str, Any]:
    figures: dict[str, Any] = {"fallbacks": check_sampler(model).fallbacks}
    short, medium = cost_of_call(model, _SHORT), cost_of_call(model, _MEDIUM)
    names = "launches", "waits", "host_ms"
    per_token = (medium - short) / (_MEDIUM - _SHORT)
    figures["per_token"] = dict(zip(names, per_token.round(3), strict=True))
    figures["per_call"] = dict(zip(names, (short - _SHORT * per_token).round(), strict=True))
    for tokens in (_SHORT, _LONG):
        own = capacity(model, tokens)
        figures[f"answers_of_{tokens}"] = own | (plan(model, tokens) if in_grpo else {})
    return figures


def requests_of(tokens: int) -> list[Request]:
    prompts = [[3 + number] * _PROMPT_TOKENS for number in range(_PROMPTS)]
    return [Request(p, np.zeros(tokens), stops=[2]) for p in prompts for _ in range(_GROUP_SIZE)]


def cost_of_call(model: Any, tokens: int) -> np.ndarray:
    """Launches, waits, and milliseconds of this process's CPU time."""
    requests = requests_of(tokens)
    gc.collect()
    before, began = Counts.now(), time.process_time()
    complete(model, requests, 1.0, len(requests))
    seconds, counts = time.process_time() - began, Counts.now() - before
    return np.array([counts.launches, counts.waits, 1000 * seconds])


def capacity(model: Any, tokens: int) -> dict[str, float]:
    """How many answers reach their last token in the same step, and so are whole in the cache
    together, and the memory in use by then, as the driver counts it."""
    requests, figures = requests_of(tokens), {}

    def stop_at_first_end(advanced: list[Request]) -> None:
        if ended := sum(request.done for request in advanced):
            free, total = torch.cuda.mem_get_info()
            figures.update(at_once=ended, used_gb=round((total - free) / 1e9, 1))
            raise StopIteration

    with suppress(StopIteration):
        complete(model, requests, 1.0, len(requests), stop_at_first_end)
    return figures


def plan(model: Any, tokens: int) -> dict[str, float]:
    """The planner's peak for GRPO with these answers, at its smallest micro-batch."""
    sampling: Any = {"group_size": _GROUP_SIZE, "max_new_tokens": tokens}
    train = TrainSettings(rewards=["reward.py:score"], batch_size=_PROMPTS, sampling=sampling)
    work = Workload(HardwareSettings(), ModelShape.of(model), train, _PROMPT_TOKENS + tokens)
    gpu_bytes = torch.cuda.get_device_properties().total_memory
    return {"planned_gb": round(work.min_memory(Placement(device="cuda"), gpu_bytes) / 1e9, 1)}


if __name__ == "__main__":
    main()
