"""One family's way from a published folder to an export, judged by plain transformers."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch.nn.functional import cross_entropy

from fournee.training import FourneeError, Trainer, load_tokens
from fournee.training.models.classes import (
    refuse_unfit_family,
    refuse_unless_causal,
)
from fournee.training.models.export import export_trained
from fournee.training.models.loading import build_model, build_trainable, open_model
from fournee.training.models.sdpa import attention_options
from fournee.training.models.towers import tower_parameters
from fournee.training.sampling.sampler import generate
from fournee.training.settings.model import ModelSettings
from tests.tiny import CHATML, tiny_tokenizer, write_chats

from .shrinking import tiny_config

_CPU = torch.device("cpu")
_END = "<|end|>"  # no base has it, so each must grow its vocabulary and learn the new row


@dataclass
class Outcome:
    family: str
    verdict: Literal["right", "refused", "wrong", "crashed", "not built"]
    reason: str = ""
    fast_path: list[bool] = field(default_factory=list)  # in full, and with LoRA


class Trials:
    """The data and the tokenizers that all families share."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.own_tokenizer = folder, tiny_tokenizer()
        self.grown_tokenizer = tiny_tokenizer(CHATML.replace("<|im_end|>", _END))
        self.grown_tokenizer.add_special_tokens({"extra_special_tokens": [_END]})
        chats = write_chats(folder / "chats.jsonl", rows=12)
        splits = {"validation_size": 2, "test_size": 0, "max_length": 64}
        self.tokens = {
            tokenizer: load_tokens(chats, tokenizer, cache=folder / "cache", **splits)
            for tokenizer in (self.own_tokenizer, self.grown_tokenizer)
        }

    def run(self, family: str) -> Outcome:
        try:
            refuse_unfit_family(family)
            refuse_unless_causal(transformers.AutoConfig.for_model(family))
            base = self._publish(family)
        except FourneeError as error:
            return Outcome(family, "refused", str(error))
        except Exception as error:
            return Outcome(family, "not built", " ".join(f"{error!r}".split())[:200])
        tokenizer, remark = self.grown_tokenizer, ""
        try:
            build_model(ModelSettings(name=base.name_or_path), tokenizer)
        except FourneeError as error:
            tokenizer, remark = self.own_tokenizer, str(error)
        try:
            paths = [self._train(base, tokenizer, lora) for lora in (None, {"rank": 2})]
        except (_Wrong, FourneeError) as error:
            return Outcome(family, "wrong", str(error))
        return Outcome(family, "right", remark, paths)

    def _publish(self, family: str) -> Any:
        """With transformers alone, in the class that the family's makers upload."""
        config = tiny_config(family)
        multimodal = type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
        auto = "AutoModelForMultimodalLM" if multimodal else "AutoModelForCausalLM"
        build = getattr(transformers, auto).from_config
        with torch.device("meta"):
            if (size := build(tiny_config(family)).num_parameters()) > 30e6:
                raise ValueError(f"it still has {size:,} parameters")
        torch.manual_seed(0)
        model = build(config, dtype=torch.float32)
        for part in (model, self.own_tokenizer):
            part.save_pretrained(self.folder / family)
        base = _plainly_loaded(type(model), self.folder / family)
        _logits(base, range(3, 23))
        return base

    def _train(self, base: Any, tokenizer: Any, lora: dict[str, Any] | None) -> bool:
        how, folder = "LoRA" if lora else "full", Path(f"{base.name_or_path}-{bool(lora)}")
        settings = ModelSettings.model_validate({"name": base.name_or_path, "lora": lora})
        train, held_out = self.tokens[tokenizer].train, self.tokens[tokenizer].validation
        model = build_trainable(settings, tokenizer, 64, 0, _CPU, torch.float32)
        recipe = {"steps": 3, "batch_size": 2, "lr": 3e-3, "warmup": 0}
        trainer = Trainer(
            model, train, held_out, validation={"every": 3}, hardware={"device": "cpu"}, **recipe
        )
        summary = trainer.train()
        before, *_, after = (validation.loss for validation in trainer.history.validations)
        _expect(after < before, f"{how}: the loss went from {before} to {after}")
        export_trained(
            model,
            tokenizer,
            settings,
            folder,
            dtype=torch.float32,
            device=_CPU,
            samples=held_out,
        )

        export = _plainly_loaded(type(base), folder)
        _expect(export.config.architectures == base.config.architectures, f"{how}: another class")
        found = _loss_token_by_token(export, held_out)
        _expect(math.isclose(found, after, rel_tol=1e-3), f"{how}: {found} exported, not {after}")
        _expect(_is_causal(export, held_out[0].ids), f"{how}: a token sees those after it")
        apart = tower_parameters(base)
        for name, weight in base.named_parameters():
            kept = weight not in apart or torch.equal(weight, export.get_parameter(name))
            _expect(kept, f"{how}: {name} changed")
        prompts = [sample.ids[: sample.mask.argmax()].tolist() for sample in held_out]
        generate(open_model(folder, "cpu"), tokenizer, prompts, max_new_tokens=3)
        return summary.method.fast_path


class _Wrong(Exception):
    pass


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise _Wrong(otherwise)


def _plainly_loaded(kind: Any, folder: Path) -> Any:
    options = attention_options(transformers.AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, **options)


@torch.no_grad()
def _logits(model: Any, ids: Any) -> torch.Tensor:
    return model(input_ids=torch.tensor([list(map(int, ids))]), use_cache=False).logits[0]


def _loss_token_by_token(model: Any, samples: Any) -> float:
    """Each sample alone, with no padding and no packing."""
    losses = []
    for sample in samples:
        following = torch.tensor(sample.ids[1:].tolist())
        each = cross_entropy(_logits(model, sample.ids)[:-1], following, reduction="none")
        losses += each[torch.tensor(sample.mask[1:])].tolist()
    return sum(losses) / len(losses)


def _is_causal(model: Any, ids: Any) -> bool:
    one, other = (_logits(model, [*ids[:12], *ending])[:12] for ending in ([5] * 4, [9] * 4))
    return torch.allclose(one, other, atol=2e-5)
