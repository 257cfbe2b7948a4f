"""The model and the samples that every contender trains on."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import CONFIG_MAPPING

from fournee.training import FourneeError, load_tokens
from fournee.training.data.splits.download import gather_rows
from fournee.training.data.store import TokenStore, write_store
from fournee.training.data.tokens.bpe import train_bpe
from fournee.training.data.tokens.tokenizer import load_tokenizer, save_tokenizer
from fournee.training.disk.stored import StoredRecord
from fournee.training.models.loading import build_model
from fournee.training.models.lora import add_adapter
from fournee.training.settings.data import DataSettings, TokenizerSettings
from fournee.training.settings.model import LoraSettings, ModelSettings


class Workload(StoredRecord):
    """One round. Beside it lie `tokenizer/`, and `samples/` in the order of the steps."""

    model: ModelSettings
    device: str
    batch_size: int
    warmup: int
    steps: int
    lora: bool = False
    lr: float = 2e-5

    def build(self, folder: Path) -> tuple[Any, Any, TokenStore]:
        tokenizer = load_tokenizer(folder / "tokenizer")
        model = build_model(self.model, tokenizer)
        if self.lora:  # dropout would set the losses apart
            model = add_adapter(model, LoraSettings(dropout=0.0))
        return model, tokenizer, TokenStore(folder / "samples")


def model_settings(name: str, random_weights: bool) -> ModelSettings:
    if name in CONFIG_MAPPING and random_weights:
        vocabulary = {"vocab_size": CONFIG_MAPPING[name]().vocab_size}
        return ModelSettings(family=name, config=vocabulary)
    return ModelSettings(name=name, weights="random" if random_weights else "pretrained")


def tokenize(options: Namespace, model: ModelSettings, folder: Path) -> TokenStore:
    tokenizer = _tokenizer(options, model, folder)
    splits = {"validation_size": 0, "test_size": 0, "on_bad_row": "skip"}
    tokens = load_tokens(
        options.data, tokenizer, cache=folder / "cache", max_length=options.max_length, **splits
    )
    save_tokenizer(tokenizer, folder / "tokenizer")
    return tokens.train


def draw_round(store: TokenStore, workload: Workload, seed: int, folder: Path) -> TokenStore:
    """A CPU compiles nothing, so it warms up on the shortest samples, which saves minutes."""
    warming, timed = (workload.batch_size * n for n in (workload.warmup, workload.steps))
    chosen = np.resize(np.random.RandomState(seed).permutation(len(store)), timed + warming)
    if workload.device == "cpu":
        chosen[timed:] = np.resize(np.argsort(store.lengths, kind="stable"), warming)
    workload.write(folder / "workload.json")
    samples = (store[int(index)] for index in np.roll(chosen, warming))
    return write_store(folder / "samples", samples, "chat", store.max_length)


def _tokenizer(options: Namespace, model: ModelSettings, folder: Path) -> Any:
    """A config may come with no tokenizer. One is then trained on the data."""
    try:
        if model.name and len(found := load_tokenizer(model.name)) > 256:
            return found
    except FourneeError:
        if not model.from_scratch:
            raise
    (folder / "rows").mkdir()
    gather_rows(DataSettings(source=options.data, on_bad_row="skip"), folder / "rows")
    return train_bpe(folder / "rows", TokenizerSettings(vocab_size=8192))
