"""Does pure-bf16 end where fp32 does, at a learning rate that plain bf16 rounds away?

    python -m benchmarks.pure_bf16

Every run takes 300 steps at 1e-5 from the same weights, which bf16 holds exactly. A seed changes
the order of the data and, in pure-bf16, the rounding noise. Two seeds can agree by chance, so there
are ten. `bf16` has the same arithmetic on fp32 weights, and plain bf16 is torch's AdamW on bf16
weights. It prints a line of JSON for each.
"""

import json
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from fournee.training import Trainer, load_tokens
from fournee.training.data.library import Tokens
from fournee.training.models.weights import cast_weights
from fournee.training.optim import optimizers
from tests.tiny import tiny_model, tiny_tokenizer, write_chats

SEEDS = range(1, 11)


def held_out_loss(data: Tokens, precision: str | None, seed: int = 0) -> float:
    """Measured in fp32, whatever the precision of training. With None, nothing is trained."""
    model = cast_weights(cast_weights(tiny_model(), torch.bfloat16), torch.float32)
    if precision:
        run = {"steps": 300, "lr": 1e-5, "schedule": "constant", "batch_size": 2, "seed": seed}
        Trainer(model, data.train, precision=precision, hardware={"device": "cpu"}, **run).train()
    total, count = 0.0, 0
    with torch.no_grad():
        for sample in data.validation:
            ids, mask = torch.tensor(sample.ids)[None], torch.tensor(sample.mask)
            loss = model.float()(input_ids=ids, labels=ids.where(mask, -100)).loss
            total, count = total + float(loss) * sample.target_count, count + sample.target_count
    return round(total / count, 5)


def report(name: str, losses: list[float]) -> None:
    figures = {"losses": losses, "mean": round(mean(losses), 5)}
    if len(losses) > 1:
        figures["standard_deviation"] = round(stdev(losses), 5)
    print(json.dumps({name: figures}), flush=True)


def main() -> None:
    with TemporaryDirectory() as folder:
        chats = write_chats(Path(folder, "chats.jsonl"), rows=2000)
        data = load_tokens(chats, tiny_tokenizer(), cache=folder, validation_size=64, test_size=0)
        report("start", [held_out_loss(data, None)])
        full = [held_out_loss(data, "fp32", seed) for seed in SEEDS]
        report("fp32", full)
        pure = [held_out_loss(data, "pure-bf16", seed) for seed in SEEDS]
        report("pure-bf16", pure)
        report("pure-bf16 minus fp32", [round(a - b, 5) for a, b in zip(pure, full, strict=True)])
        report("bf16", [held_out_loss(data, "bf16", SEEDS[0])])
        with patch.object(optimizers, "StochasticRounding", lambda optimizer, seed: optimizer):
            report("plain bf16", [held_out_loss(data, "pure-bf16", SEEDS[0])])


if __name__ == "__main__":
    main()
