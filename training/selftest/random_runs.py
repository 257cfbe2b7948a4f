"""Random models, random chats, and short runs of the one on the other."""

import logging
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from ..data.store import Sample, write_store
from ..trainer import Trainer

SMALL = {  # heads as wide as a real model's, as the flash kernels are built for each width
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
PLAIN_DESCENT = {"optimizer": "sgd", "betas": (0, 0), "weight_decay": 0, "clip": 0, "warmup": 0}
"""Settings under which a step moves each weight by the rate times its gradient."""


def random_model(family: str = "llama", **config: Any) -> Any:
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SMALL | tokens | config))


def random_chats(lengths: Sequence[int], shared: int = 0, seed: int = 0) -> list[Sample]:
    """Each starts with the same `shared` tokens, and its last two thirds are the answer."""
    draw = np.random.default_rng(seed)
    chats = []
    for length in lengths:
        ids = draw.integers(3, SMALL["vocab_size"], length)
        ids[:shared] = np.arange(3, 3 + shared)
        chats.append(Sample(ids, np.arange(length) >= max(shared, length // 3)))
    return chats


def trainer_for(model: nn.Module, chats: list[Sample], scratch: Path, **settings: Any) -> Trainer:
    """One step over all of `chats`, on one device and not compiled, unless `settings` differ."""
    longest = max(len(chat.ids) for chat in chats)
    store = write_store(Path(mkdtemp(dir=scratch)), chats, "chat", longest)
    hardware = {"devices": 1, "compile": "off"} | settings.pop("hardware", {})
    usual: dict[str, Any] = {"steps": 1, "batch_size": len(chats), "hardware": hardware}
    return Trainer(model, store, **usual | settings)


def weights_of(model: nn.Module) -> Tensor:
    return torch.cat([weight.detach().flatten().cpu().double() for weight in model.parameters()])


def gap(found: Tensor, expected: Tensor) -> float:
    """How far `found` lies from `expected`, as a share of the size of `expected`."""
    return float((found - expected).norm() / expected.norm())


def new_processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, get_context("spawn"), initializer=show_warnings_only)


def show_warnings_only() -> None:
    logging.getLogger(__name__.rpartition(".selftest")[0]).setLevel(logging.WARNING)
    transformers_logging.disable_progress_bar()
