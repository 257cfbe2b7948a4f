"""The guard on every export: loaded again, it must give the loss of the model that was trained."""

import logging
import math
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoTokenizer

from ..errors import UserError
from .classes import auto_class
from .loading import HOST, open_adapter
from .lora import without_adapter_shell
from .sdpa import attention_options, without_cudnn
from .targets import expert_weights
from .weights import stream_layers

log = logging.getLogger(__name__)

# One small batch, as the dry run pays for it too.
_TOKENS = 1024
_LONGEST = 256
_MAX_SAMPLES = 32
_HARD_TO_SPLIT = " IT'S  12345 (fourne\u0301es),\n\n\t6"


class MaskedIds(Protocol):
    @property
    def ids(self) -> np.ndarray: ...

    @property
    def mask(self) -> np.ndarray: ...


class ExportCheck:
    """Make it before the trained `model` is merged or cast."""

    def __init__(
        self, model: Any, samples: Iterable[MaskedIds], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.dtype, self.device = dtype, device
        self.ids_BT, self.present_BT, self.targets_BT = _batch(samples)
        # The export is loaded where the trained model was, unless it is much larger: then it stays
        # in its mapped files. Experts are never quantized, and loading them copies them.
        causal = without_adapter_shell(model)
        grows = getattr(causal, "is_loaded_in_4bit", False) and not expert_weights(causal)
        self.home = HOST if grows else model.device
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            self.expected = self._loss(model)

    def model_in(self, folder: Path) -> None:
        advice = "Its checkpoints are kept. Please report this, with the model's name."
        try:
            config = AutoConfig.from_pretrained(folder)
            model, report = auto_class(config).from_pretrained(
                folder,
                dtype="auto",
                device_map=None if self.home == HOST else {"": self.home},
                output_loading_info=True,
                **attention_options(config),
            )
        except torch.OutOfMemoryError:
            raise
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise UserError(
                f"transformers cannot load the export ({error}), so it was not written. {advice}"
            ) from error
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"The export lacks {missing[0]}, so it was not written. {advice}")
        self._compare(model, advice)

    def adapter_in(self, folder: Path, quantized: bool) -> None:
        model = open_adapter(
            folder, self.dtype, self.device if quantized else self.home, quantize=quantized
        )
        advice = "An adapter does not hold model.config's changes. Set model.lora.export: merged."
        self._compare(model, advice)

    def tokenizer_in(self, folder: Path, trained: Any) -> None:
        """For a few families, transformers rebuilds any tokenizer by the family's own rules."""
        loaded: Any = AutoTokenizer.from_pretrained(folder)
        texts = [_HARD_TO_SPLIT, *trained.batch_decode(self.ids_BT.tolist())]
        if loaded(texts, verbose=False).input_ids != trained(texts, verbose=False).input_ids:
            log.warning(
                "AutoTokenizer loads this family's tokenizers as %s, which splits text in another "
                "way than training did. Load the export's with PreTrainedTokenizerFast, or train "
                "a model of another family.",
                type(loaded).__name__,
            )

    def _compare(self, loaded: Any, advice: str) -> None:
        found = self._loss(loaded)
        # A model that diverged is not the export's fault, and has its own message.
        if math.isfinite(self.expected) and not abs(found - self.expected) <= self._tolerance():
            raise UserError(
                f"Loaded again, the export has a loss of {found:.4f} where the trained model has "
                f"{self.expected:.4f}, so it was not written. {advice}"
            )

    def _tolerance(self) -> float:
        """Half precision and tf32 round each token's loss, which evens out over many tokens."""
        if self.dtype == torch.float32 and self.device.type == "cpu":
            return 1e-3 * max(1.0, self.expected)
        return 0.02 * self.expected + 0.5 / math.sqrt(int(self.targets_BT.sum()))

    @torch.no_grad()
    @without_cudnn()
    def _loss(self, model: Any) -> float:
        ids_BT, present_BT = self.ids_BT.to(self.device), self.present_BT.to(self.device)
        stream_layers(model.eval(), self.device)
        logits_BTV = model(input_ids=ids_BT, attention_mask=present_BT, use_cache=False).logits
        chosen = self.targets_BT[:, 1:]
        return float(cross_entropy(logits_BTV[:, :-1][chosen].float(), ids_BT[:, 1:][chosen]))


def _batch(samples: Iterable[MaskedIds]) -> list[Tensor]:
    """Of each sample, the window that ends with its last target. A bare prompt counts whole."""
    ids, targets = [], []
    for sample in islice((one for one in samples if len(one.ids) > 1), _MAX_SAMPLES):
        own, mask = sample.ids[sample.ids >= 0], sample.mask[sample.ids >= 0]  # without its images
        mask = mask if mask[1:].any() else np.ones_like(mask)
        end = int(np.flatnonzero(mask)[-1]) + 1
        window = slice(max(0, end - _LONGEST), end)
        ids.append(torch.tensor(own[window].astype(np.int64)))
        targets.append(torch.tensor(mask[window]))
        if len(ids) * max(map(len, ids)) >= _TOKENS:
            break
    present = [torch.ones_like(row) for row in ids]
    return [pad_sequence(rows, batch_first=True) for rows in (ids, present, targets)]
