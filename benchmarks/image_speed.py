"""Fine-tuning on images: Fournée against TRL's SFTTrainer, with the tower frozen on both sides.

    python benchmarks/image_speed.py shapes_vqa/questions.jsonl --images 4
    python benchmarks/image_speed.py shapes_vqa/questions.jsonl --images 8 --questions 1

Both train for one epoch on the questions about the file's first images, so the share of rows that
bring a new image is that of a whole first epoch. They get the same batches, resolution and targets,
and neither recomputes activations. Loading and start-up checks are not timed.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from fournee.training import Trainer, load, load_tokens
from fournee.training.batching.examples import Chats
from fournee.training.batching.order import SampleOrder
from fournee.training.images.processor import processor_of

_LR, _SEED = 2e-5, 42


class Timing(NamedTuple):
    seconds: float
    losses: list[float]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSONL with image, question and answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--questions", type=int, help="the most for each image; by default all")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is shared")
    options = parser.parse_args()
    rows = first_rows(options.file, options.images, options.questions)
    rows = rows[: len(rows) // options.batch_size * options.batch_size]
    clock = time.process_time if options.cpu_time else wall_clock
    with TemporaryDirectory() as folder:
        ours, order = fournee(options.model, rows, options.batch_size, Path(folder), clock)
        in_order = [rows[index] for index in order]
        theirs = trl(options.model, in_order, options.batch_size, Path(folder), clock)
    gaps = (abs(one - other) for one, other in zip(ours.losses, theirs.losses, strict=True))
    results = {"rows": len(rows), "fournee": ours._asdict(), "trl": theirs._asdict()}
    speedup = round(theirs.seconds / ours.seconds, 2)
    print(json.dumps(results | {"speedup": speedup, "largest_loss_gap": max(gaps)}))


def first_rows(file: Path, images: int, questions: int | None) -> list[dict[str, str]]:
    by_image = defaultdict(list)
    for row in map(json.loads, file.read_text().splitlines()):
        by_image[row["image"]].append(row | {"image": str(file.parent.absolute() / row["image"])})
    return [row for own in list(by_image.values())[:images] for row in own[:questions]]


def wall_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def fournee(
    name: str, rows: list[dict[str, str]], batch_size: int, folder: Path, clock: Callable[[], float]
) -> tuple[Timing, list[int]]:
    """With the order of its rows. It leaves its processor in `folder`."""
    (file := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model, tokenizer = load(name)
    reading = {"validation_size": 0, "test_size": 0, "deduplicate": False}
    samples = load_tokens(file, tokenizer, cache=folder, **reading).train
    processor = processor_of(tokenizer)
    assert processor
    processor.save(folder)
    tokenizer.save_pretrained(folder)
    steps, schedule = len(rows) // batch_size, {"schedule": "constant", "warmup": 0, "seed": _SEED}
    trainer = Trainer(model, samples, steps=steps, batch_size=batch_size, lr=_LR, **schedule)
    began = clock()
    trainer.train()
    timing = Timing(clock() - began, [step.loss for step in trainer.history.steps])
    order = SampleOrder(len(rows), batch_size, _SEED, by_image=Chats(samples).by_image)
    return timing, order.first_seen(steps).tolist()


def trl(
    name: str, rows: list[dict[str, str]], batch_size: int, folder: Path, clock: Callable[[], float]
) -> Timing:
    from datasets import Dataset, Image
    from transformers import AutoProcessor
    from trl.trainer.sft_config import SFTConfig
    from trl.trainer.sft_trainer import SFTTrainer

    model, processor = load(name)[0], AutoProcessor.from_pretrained(folder)  # its tower is frozen
    # TRL would also learn the line break after the stop token.
    processor.chat_template = (
        f"{{% set text %}}{processor.chat_template}{{% endset %}}"
        "{{ text if add_generation_prompt else text.rstrip() }}"
    )
    chats: list[dict[str, Any]] = [
        {
            "image": row["image"],
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in rows
    ]
    on_cpu = not torch.cuda.is_available()
    config = SFTConfig(
        output_dir=str(folder / "trl"),
        max_steps=len(rows) // batch_size,
        per_device_train_batch_size=batch_size,
        learning_rate=_LR,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        max_length=None,
        train_sampling_strategy="sequential",
        activation_checkpointing=False,
        use_cpu=on_cpu,
        bf16=not on_cpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data = Dataset.from_list(chats).cast_column("image", Image())
    trainer = SFTTrainer(model, config, train_dataset=data, processing_class=processor)
    began = clock()
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Timing(clock() - began, losses)


if __name__ == "__main__":
    main()
