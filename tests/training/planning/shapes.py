import json
from functools import cache

from fournee.training.models.shape import shape_of
from fournee.training.settings.model import ModelSettings

SMOLLM3 = {"family": "smollm3"}  # the defaults of its config are those of SmolLM3-3B
LLAMA_7B = {"family": "llama"}
LLAMA_8B = LLAMA_7B | {
    "config": {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}
}
LLAMA_70B = LLAMA_7B | {
    "config": {
        "vocab_size": 128_256,
        "hidden_size": 8192,
        "intermediate_size": 28_672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    }
}
QWEN3_30B_A3B = {"family": "qwen3_moe", "config": {"num_hidden_layers": 48}}


def shape(**model):
    return _shape(json.dumps(model))


@cache
def _shape(model):
    return shape_of(ModelSettings(**json.loads(model)))
