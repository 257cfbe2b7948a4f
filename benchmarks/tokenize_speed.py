"""The download and tokenize stages at full size, beside TRL's preparation of a sample.

    python benchmarks/tokenize_speed.py FILE... [--rows 80000 800000] [--sample 5000]

The chats in FILE are repeated. Repeats alone would flatter our cache of words, so one word in ten
gets an ending that it has never had. Our times are whole processes, start-up included; TRL's leave
out its imports and the loading of the file. The last line printed is JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np

from fournee.tasks.workspace.root import create_workspace
from fournee.training import load_tokens
from fournee.training.data.shapes.cleaning import Kept
from fournee.training.data.splits.reading import Bookmark, read_source
from fournee.training.data.summary import DataSummary
from fournee.training.data.tokens.tokenizer import load_tokenizer
from fournee.training.settings.data import Source

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARK = "\ue000"
MAX_LENGTH = 1024  # TRL's default
# TRL can only mask with generation markers, which this model's template lacks. Both sides get this.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] + '\n' }}"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ message['content'] }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def read_chats(files: list[str]) -> list[list[dict[str, Any]]]:
    batches = (batch for file in files for batch, _ in read_source(Source(source=file), Bookmark()))
    chats = [kept.row.messages for batch in batches for kept in batch if isinstance(kept, Kept)]
    return [chats[at] for at in np.random.default_rng(0).permutation(len(chats))]


def marked(turn: dict[str, Any]) -> dict[str, Any]:
    words = turn["content"].split(" ")
    words[::10] = [word + MARK for word in words[::10]]
    return turn | {"content": " ".join(words)}


def write_rows(path: Path, chats: list[list[dict[str, Any]]], rows: int) -> Path:
    """An ending is three letters, and follows from how often the chats have come round."""
    templates = [json.dumps({"messages": list(map(marked, c))}, ensure_ascii=False) for c in chats]
    endings = ("".join(letters) for letters in product(ascii_lowercase, repeat=3))
    lines = (template.replace(MARK, ending) for ending in endings for template in templates)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in islice(lines, rows))
    return path


def run_stage(root: Path, stage: str) -> tuple[float, int]:
    """Its seconds and its peak memory in bytes."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "fournee.tasks", stage, "chats"], cwd=root)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The {stage} stage failed.")
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def measure_ours(chats: list[list[dict[str, Any]]], rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        create_workspace(root)
        write_rows(root / "chats.jsonl", chats, rows)
        (root / "chat.jinja").write_text(TEMPLATE)
        data = {"source": "chats.jsonl", "template": "chat.jinja", "max_length": MAX_LENGTH}
        experiment = {"model": {"name": MODEL}, "data": data}
        (root / "params.yaml").write_text(json.dumps({"experiments": {"chats": experiment}}))
        run_stage(root, "settings")
        download, tokenize = run_stage(root, "download"), run_stage(root, "tokenize")
        summary = DataSummary.read(root / "prepared/chats/tokens/summary.json")
    return {
        "rows": rows,
        "tokens": sum(split.tokens for split in summary.splits.values()),
        "download_seconds": round(download[0], 1),
        "tokenize_seconds": round(tokenize[0], 1),
        "rows_per_second": round(rows / tokenize[0]),
        "rows_per_second_with_download": round(rows / (download[0] + tokenize[0])),
        "peak_memory_bytes": max(download[1], tokenize[1]),
    }


def measure_trl(sample: Path, assistant_only: bool) -> dict[str, Any]:
    """The time of `SFTTrainer(...)` on a loaded data set, and whether it gives what we give."""
    import datasets
    from transformers import AutoConfig, AutoModelForCausalLM
    from trl.trainer.sft_config import SFTConfig
    from trl.trainer.sft_trainer import SFTTrainer

    folder, tokenizer = sample.parent, load_tokenizer(MODEL)
    tokenizer.chat_template = TEMPLATE
    tiny = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), num_attention_heads=1, **tiny)
    model: Any = AutoModelForCausalLM.from_config(config)
    options = SFTConfig(str(folder), use_cpu=True, bf16=False, assistant_only_loss=assistant_only)
    datasets.disable_progress_bars()
    rows: Any = datasets.Dataset.from_json(str(sample), cache_dir=str(folder / str(assistant_only)))

    began = time.perf_counter()
    theirs: Any = SFTTrainer(model, options, train_dataset=rows, processing_class=tokenizer)
    seconds = time.perf_counter() - began

    whole: dict[str, Any] = {"validation_size": 0, "test_size": 0, "max_length": MAX_LENGTH}
    loss_on = "assistant" if assistant_only else "all"
    ours = load_tokens(sample, tokenizer, cache=folder, loss_on=loss_on, **whole).train
    identical = len(ours) == len(theirs.train_dataset) and all(
        row["input_ids"] == ids.tolist() and row["labels"] == np.where(mask, ids, -100).tolist()
        for (ids, mask), row in zip(ours, theirs.train_dataset, strict=True)
    )
    return {"rows_per_second": round(len(rows) / seconds), "identical": identical}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--rows", type=int, nargs="*", default=[80_000, 800_000])
    parser.add_argument("--sample", type=int, default=5_000, help="Rows for TRL; 0 leaves it out.")
    arguments = parser.parse_args()
    chats = read_chats(arguments.files)
    # Ours go first: a child's peak memory starts from its parent's, which TRL would swell.
    results: dict[str, Any] = {"fournee": [measure_ours(chats, rows) for rows in arguments.rows]}
    if arguments.sample:
        with tempfile.TemporaryDirectory() as folder:
            sample = write_rows(Path(folder, "sample.jsonl"), chats, arguments.sample)
            results["trl_default"] = measure_trl(sample, assistant_only=False)
            results["trl_assistant_only"] = measure_trl(sample, assistant_only=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
