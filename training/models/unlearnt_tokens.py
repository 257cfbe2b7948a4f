"""Untrained tokens, whose embeddings LoRA must train too, as no adapter can tell them apart.

A base that has never generated the token that ends an answer would otherwise never stop.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoTokenizer

from ..network.hub import hub_errors
from ..settings.model import ModelSettings

# Tokens that never occurred all got the same gradients, and so end up with the same row. The
# cosine of ChatML's markers with an unused token is 0.9998 in SmolLM2-135M, and 0.993 in its
# Instruct version.
_TWIN_COSINE = 0.999
_EMPTY_SHARE = 0.01  # of the median norm: what weight decay leaves of an unused row


def unlearnt_tokens(model: Any, tokenizer: Any, settings: ModelSettings, rows: int) -> list[int]:
    """`rows` is the size of the base's vocabulary, before it grew to hold the tokenizer's."""
    markers = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
    known = _own_vocabulary(settings)
    added = {number for number, text in markers.items() if known and known.get(text) != number}
    used = sorted(
        number
        for number, text in markers.items()
        if number == tokenizer.eos_token_id or text in str(tokenizer.chat_template)
    )
    # A base that stops on other tokens was not trained with this template.
    stops = np.atleast_1d(model.generation_config.eos_token_id).tolist()
    if stops == [None] or tokenizer.eos_token_id in stops:
        spare = sorted({*markers, *range(len(tokenizer), rows)})
        layers = (model.get_input_embeddings(), model.get_output_embeddings())
        used = [number for layer in layers for number in _untrained(layer.weight, used, spare)]
    return sorted({*added, *used, *range(rows, len(tokenizer))})


@torch.no_grad()
def init_new_stop_token(model: Any, tokenizer: Any, settings: ModelSettings) -> None:
    """Initialise an added stop token's row in the head from the base's own stop token.

    transformers starts it as the mean of all rows, so unlikely that a short run never generates it.
    """
    known = _own_vocabulary(settings)
    old = np.atleast_1d(model.generation_config.eos_token_id).tolist()
    if known and tokenizer.eos_token not in known and old and old[0] in known.values():
        head = model.get_output_embeddings().weight
        head[tokenizer.eos_token_id] = head[old[0]]


def _own_vocabulary(settings: ModelSettings) -> dict[str, int]:
    """Empty for a model that comes with no tokenizer."""
    with suppress(OSError, ValueError, TypeError), hub_errors(f"the model {settings.name}"):
        own = AutoTokenizer.from_pretrained(
            settings.name, revision=settings.revision, trust_remote_code=False
        )
        return own.get_vocab()
    return {}


@torch.no_grad()
def _untrained(weight_VW: Tensor, tokens: list[int], spare: list[int]) -> list[int]:
    """The `tokens` whose row is near zero, or nearly equal to another of the `spare` rows."""
    rows_TW = weight_VW[tokens].float()
    median_norm = weight_VW[:: max(1, len(weight_VW) // 1000)].float().norm(dim=1).median()
    empty_T = rows_TW.norm(dim=1) < _EMPTY_SHARE * median_norm
    cosines_TS = normalize(rows_TW) @ normalize(weight_VW[spare].float()).T
    twin_T = (cosines_TS > _TWIN_COSINE).sum(1) > 1  # each is among the spare rows itself
    return [
        token for token, is_untrained in zip(tokens, empty_T | twin_T, strict=True) if is_untrained
    ]
