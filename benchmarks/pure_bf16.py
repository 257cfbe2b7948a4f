"""Does pure-bf16 end where fp32 does, at a learning rate that plain bf16 rounds away?

    python -m benchmarks.pure_bf16

Every run takes 300 steps at 1e-5 from the same weights, which bf16 holds exactly. A seed changes
only the order of the data. Plain bf16 is torch's AdamW on bf16 weights. It prints JSON.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from fournee.training import Trainer, load_tokens
from fournee.training.data.library import Tokens
from fournee.training.models.weights import cast_weights
from fournee.training.optim import optimizers
from tests.tiny import tiny_model, tiny_tokenizer, write_chats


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


def main() -> None:
    with TemporaryDirectory() as folder:
        chats = write_chats(Path(folder, "chats.jsonl"), rows=2000)
        data = load_tokens(chats, tiny_tokenizer(), cache=folder, validation_size=64, test_size=0)
        losses = {"start": held_out_loss(data, None)}
        for precision in ("fp32", "pure-bf16"):
            for seed in (1, 2):
                losses[f"{precision}, seed {seed}"] = held_out_loss(data, precision, seed)
        with patch.object(optimizers, "StochasticRounding", lambda optimizer, seed: optimizer):
            losses["plain bf16, seed 1"] = held_out_loss(data, "pure-bf16", 1)
    print(json.dumps(losses))


if __name__ == "__main__":
    main()
