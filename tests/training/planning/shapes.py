from functools import cache

from fournee.training.models.shape import shape_of
from fournee.training.settings.model import ModelSettings

SMOLLM3 = {"family": "smollm3"}  # the defaults of its config are those of SmolLM3-3B
LLAMA_7B = {"family": "llama"}


@cache
def shape(**model):
    return shape_of(ModelSettings(**model))
