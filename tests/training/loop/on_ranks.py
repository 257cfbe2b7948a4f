"""Run under torchrun by test_ranks.py: trains each case, and saves its weights and history."""

import json
import math
import os
import sys
from pathlib import Path

import torch

from fournee.training import Callback, Trainer
from fournee.training.data.store import TokenStore
from fournee.training.disk.digests import digest_of
from fournee.training.distributed.shards import local
from fournee.training.loop.lr_trials import LrTrials
from tests.engines import cramped
from tests.tiny import tiny_model
from tests.training.models.bases import trainable


class Storages(Callback):
    """Notes where gradients lie whenever a backward pass reaches the first trained weight."""

    def __init__(self, model):
        self.model, self.seen = model, set()

    def on_train_start(self, run):
        next(p for p in self.model.parameters() if p.requires_grad).register_hook(self.note)

    def note(self, gradient):
        found = [p.grad for p in self.model.parameters() if p.grad is not None]
        self.seen |= {local(each).untyped_storage().data_ptr() for each in found}


def train(root, name, hardware, settings, fault=None, folder=None):
    model, second = tiny_model(tie_word_embeddings=True), os.environ.get("RANK") == "1"
    if name == "qlora":
        model = trainable(str(root / "base"), lora={"quantize": True})[0]
    if name == "8-bit":  # bitsandbytes leaves the state of smaller weights in fp32
        model = tiny_model(intermediate_size=256)
    storages, past_trials = Storages(model), False
    if fault == "memory" and second:
        cramped(model, 45)
    if fault == "nan":
        calls = iter(range(999))
        model.model.norm.register_forward_hook(
            lambda module, _, hidden: (
                hidden * math.nan
                if second and past_trials and module.training and next(calls) == 2
                else hidden
            )
        )
    if fault == "idle":
        model.spare = torch.nn.Linear(2, 2)
    if fault == "kernel" and second:
        model.lm_head.register_forward_hook(
            lambda module, _, logits: logits * (1 if past_trials else 9)
        )
    data = [TokenStore(root / split) for split in ("train", "validation")]
    settings = {"steps": 6, "batch_size": 5, "lr": 1e-3, "eps": 1e-4} | settings
    trainer = Trainer(
        model,
        *data,
        folder=root / (folder or name) / "run",
        callbacks=[storages],
        checkpoint={"every": 3},
        validation={"every": 3},
        hardware={"device": "cpu", "timeout_seconds": 180, **hardware},
        **settings,
    )
    past_trials, trainer.engine.module.tile_tokens = True, 16
    if fault == "trials":
        runner = LrTrials(trainer.engine, 3, root / name / "trials")
        losses = [runner.run(lr).loss for lr in (1e-3, 1e-2, 1e-3)]
        if trainer.leads:
            (root / name / "losses.json").write_text(json.dumps(losses))
        return
    method = trainer.train().method
    trainer.save(root / name / "model")
    digests = trainer.engine.world.gather(
        digest_of([local(weight).float().tolist() for weight in model.parameters()])
    )
    if trainer.leads:
        trainer.history.write(root / name / "history.json")
        held = sum(local(p).numel() for p in model.parameters()) / model.num_parameters()
        (root / name / "share").write_text(str(held))
        notes = method.model_dump() | {"gradient_storages": len(storages.seen)}
        notes["weight_digests"] = digests
        (root / name / "notes.json").write_text(json.dumps(notes))


if __name__ == "__main__":
    for case in json.loads(sys.argv[2]):
        train(Path(sys.argv[1]), **case)
