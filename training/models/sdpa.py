"""The attention that a model uses outside the packed path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..system.internals import attention_of


def attention_options(config: Any) -> dict[str, Any]:
    """The attention options for transformers' loaders. SDPA cannot soft-cap attention scores, and
    any other implementation that config.json may name would come from the Hub."""
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return {"attn_implementation": "eager"}
    if attention_of(config) not in (None, "eager", "sdpa"):
        return {"attn_implementation": None}
    return {}


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Keep SDPA off cuDNN's kernel, which it prefers on some GPUs (pytorch#196678, #193893)."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
