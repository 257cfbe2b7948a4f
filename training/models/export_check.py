"""The guard on every export: loaded again, it must give the loss of the model that was trained."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoTokenizer

from ..errors import UserError
from .classes import auto_class
from .layers import repeated_layers
from .loading import open_adapter
from .sdpa import attention_options, without_cudnn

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
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            self.expected = self._loss(model)

    def model_in(self, folder: Path) -> None:
        advice = "Its checkpoints are kept. Please report this, with the model's name."
        try:
            config = AutoConfig.from_pretrained(folder)
            model, report = auto_class(config).from_pretrained(
                folder, dtype="auto", output_loading_info=True, **attention_options(config)
            )
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise UserError(
                f"transformers cannot load the export ({error}), so it was not written. {advice}"
            ) from error
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"The export lacks {missing[0]}, so it was not written. {advice}")
        self._compare(model, advice)

    def adapter_in(self, folder: Path, quantized: bool) -> None:
        model = open_adapter(folder, self.dtype, self.device if quantized else None)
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
        with _brought_to(self.device, model.eval()):
            logits_BTV = model(input_ids=ids_BT, attention_mask=present_BT, use_cache=False).logits
        chosen = self.targets_BT[:, 1:]
        return float(cross_entropy(logits_BTV[:, :-1][chosen].float(), ids_BT[:, 1:][chosen]))


def _batch(samples: Iterable[MaskedIds]) -> list[Tensor]:
    """Of each sample, the window that ends with its last target. A bare prompt counts whole."""
    ids, targets = [], []
    for sample in islice((one for one in samples if len(one.ids) > 1), _MAX_SAMPLES):
        mask = sample.mask if sample.mask[1:].any() else np.ones_like(sample.mask)
        end = int(np.flatnonzero(mask)[-1]) + 1
        window = slice(max(0, end - _LONGEST), end)
        ids.append(torch.tensor(sample.ids[window].astype(np.int64)))
        targets.append(torch.tensor(mask[window]))
        if len(ids) * max(map(len, ids)) >= _TOKENS:
            break
    present = [torch.ones_like(row) for row in ids]
    return [pad_sequence(rows, batch_first=True) for rows in (ids, present, targets)]


@contextmanager
def _brought_to(device: torch.device, model: Any) -> Iterator[None]:
    """A model on the CPU visits the device layer by layer, as it may not fit there whole."""
    if model.device.type == device.type:
        yield
        return

    def arrive(layer: nn.Module, *_: Any) -> None:
        layer.to(device)

    def leave(layer: nn.Module, *_: Any) -> None:
        layer.cpu()

    layers = repeated_layers(model)
    hooks = [layer.register_forward_pre_hook(arrive) for layer in layers]
    hooks += [layer.register_forward_hook(leave) for layer in layers]
    inside = {t for layer in layers for t in chain(layer.parameters(), layer.buffers())}
    try:
        for tensor in {*model.parameters(), *model.buffers()} - inside:
            tensor.data = tensor.data.to(device)
        yield
    finally:
        for hook in hooks:
            hook.remove()
        model.cpu()
