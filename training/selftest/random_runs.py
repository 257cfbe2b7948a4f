"""Random models, random chats, and short training runs on them."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from ..data.store import TokenStore, write_store
from ..sample import Sample
from ..trainer import Trainer


class Size(NamedTuple):
    """A model's dimensions, under the names that transformers gives them."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    tie_word_embeddings: bool = True


# Heads as wide as a real model's, as the flash kernels are built for each width.
SMALL = Size(512, 256, 384, 2, 4, 2, 64)
SMOLLM3_3B = Size(128_256, 2048, 11_008, 36, 16, 4, 128)
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PLAIN_SGD = {"optimizer": "sgd", "betas": (0, 0), "weight_decay": 0, "clip": 0, "warmup": 0}
"""Settings under which a step moves each weight by the LR times its gradient."""


def random_model(family: str = "llama", size: Size = SMALL, seed: int = 0, **config: Any) -> Any:
    torch.manual_seed(seed)
    values = size._asdict() | SPECIAL_TOKENS | config
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **values))


def random_chats(
    lengths: Sequence[int], shared: int = 0, seed: int = 0, vocabulary: int = SMALL.vocab_size
) -> list[Sample]:
    """Each starts with the same `shared` tokens, and its last two thirds are the answer."""
    rng, first = np.random.default_rng(seed), len(SPECIAL_TOKENS)
    chats = []
    for length in lengths:
        ids = rng.integers(first, vocabulary, length)
        ids[:shared] = np.arange(first, first + shared)
        chats.append(Sample(ids, np.arange(length) >= max(shared, length // 3)))
    return chats


def chat_lengths(count: int) -> list[int]:
    """Lengths like those of `large-batch`, whose chats have 513 tokens on average."""
    return np.random.default_rng(0).integers(250, 776, count).tolist()


def store_of(chats: Sequence[Sample], scratch: Path, **options: Any) -> TokenStore:
    longest = max(len(chat.ids) for chat in chats)
    return write_store(Path(mkdtemp(dir=scratch), "tokens"), chats, "chat", longest, **options)


def trainer_for(model: nn.Module, data: TokenStore, **settings: Any) -> Trainer:
    """One step over all of `data`, on one device and not compiled, unless `settings` differ."""
    hardware = {"devices": 1, "compile": "off"} | settings.pop("hardware", {})
    defaults: dict[str, Any] = {
        "steps": 1,
        "batch_size": int(data.rows[-1]) + 1,
        "hardware": hardware,
    }
    return Trainer(model, data, **defaults | settings)


def weights_of(model: nn.Module) -> Tensor:
    return torch.cat([weight.detach().flatten().cpu().double() for weight in model.parameters()])
