"""The most that the stand-in H100 holds, beside what the plan says.

    make stand-in
    tests/stand_in/run h100 python -m benchmarks.memory_on_stand_in [CASE ...]

Nothing is compiled. Weights are sparse files, and so are the exports. Checkpoints are read from the
GPU but not written. Each case prints one line of JSON.
"""

import argparse
import ctypes
import json
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import yaml
from transformers import LlamaConfig, Qwen3MoeConfig

from benchmarks.flagship_on_stand_in import peak_gb, start_afresh, write_chats
from benchmarks.sparse_weights import write_empty_model, write_sparse
from fournee.tasks.workspace.inputs import hashing
from fournee.tasks.workspace.root import create_workspace
from fournee.training.batching.micro_batches import cut
from fournee.training.checkpoints.saver import Saver
from fournee.training.disk.digests import digest_of
from fournee.training.models.export import export_trained
from fournee.training.models.loading import build_trainable
from fournee.training.models.shape import shape_of
from fournee.training.optim.precision import Precision
from fournee.training.planning.placement import Workload
from fournee.training.planning.plan import Plan
from fournee.training.selftest.random_runs import random_chats, store_of, trainer_for
from fournee.training.settings.model import LoraSettings, ModelSettings
from tests.finished import run_stages
from tests.stand_in.card import Meter
from tests.tiny import tiny_tokenizer
from tests.workspaces import Workspace

GPU = torch.device("cuda", 0)
LORA, QLORA = LoraSettings(), LoraSettings(quantize=True)
_LLAMA_3: dict[str, Any] = {
    "vocab_size": 128_256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**19,
}
LLAMA_8B: dict[str, Any] = _LLAMA_3 | {"intermediate_size": 14_336}
LLAMA_70B: dict[str, Any] = _LLAMA_3 | {
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}


def steps(
    config: Any, tokens: int, lora: LoraSettings | None = None, precision: str = "auto"
) -> dict[str, Any]:
    """Two steps on samples of `tokens`, against the planner's arithmetic, with no dry run."""
    write_empty_model(Path("model"), config, torch.bfloat16)
    settings, dtypes = ModelSettings(name="model", lora=lora), Precision.choose(precision, GPU)
    model = build_trainable(
        settings, tiny_tokenizer(), tokens, 0, GPU, dtypes.dtype, None, dtypes.trained_dtype
    )
    samples = max(1, 65_536 // tokens)  # several micro-batches, unless one sample is that long
    data, meter = store_of(random_chats([tokens] * samples), Path()), Meter()
    trainer = trainer_for(model, data, steps=2, precision=precision, callbacks=[meter])
    method, engine = trainer.train().method, trainer.engine
    limits, memory = engine.sizer.limits, torch.cuda.get_device_properties().total_memory
    work = Workload(engine.setup.settings.hardware, shape_of(settings), engine.setup.recipe, tokens)
    largest = tokens * max(map(len, cut([tokens] * samples, 1, limits)[0]))
    level = work.recompute(engine.placement, memory, largest)
    planned = work.memory(engine.placement, largest, level).total / 1e9
    return {
        "peak_gb": peak_gb(),
        "planned_gb": round(planned, 2),
        "planned_over_peak": round(planned / peak_gb(), 3),
        "planned_host_gb": round(work.host_memory(engine.placement, memory) / 1e9, 1),
        "pinned_gb": round(torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0) / 1e9, 1),
        "micro_batch_tokens": largest,
        "recompute": limits.recomputes(largest).name,
        "waits_a_step": meter.steps[-1].waits,
        "fp32_products": meter.steps[-1].fp32_products,
        "fallbacks": method.fallbacks,
        "events": [event.message for event in trainer.history.events],
    }


def stages(config: Any, lora: LoraSettings) -> dict[str, Any]:
    """The real stages, with the default merged export, against the dry run's plan."""
    write_empty_model(Path("model"), config, torch.bfloat16)
    workspace, figures = Workspace(Path.cwd()), {}
    create_workspace(workspace.root)
    write_chats(Path("chats.jsonl"), 39, prompt_words=range(20, 60), answer_words=range(300, 400))
    params = yaml.safe_load(Path("params.yaml").read_text())
    params["experiments"]["large"] = {
        "model": {"name": "model", "lora": lora.model_dump()},
        "data": {"source": "chats.jsonl", "validation_size": 4, "test_size": 4},
        "train": {"steps": 5, "lr": 2e-4, "batch_size": 8, "export": "last"},
        "generate": {"max_new_tokens": 32},
        "hardware": {"compile": "off"},
    }
    Path("params.yaml").write_text(yaml.safe_dump(params))
    job = run_stages(workspace, ["download", "tokenizer", "tokenize"], name="large")
    for stage in ("dry_run", "train", "evaluate", "generate"):
        start_afresh()
        run_stages(workspace, [stage], name="large")
        figures[f"{stage}_gb"] = peak_gb()
        logging.warning("%s", figures)
    planned = Plan.read(job.layout.plan).peak_memory_bytes / 1e9
    ratio = planned / figures["train_gb"]
    return figures | {"planned_gb": round(planned, 2), "planned_over_peak": round(ratio, 3)}


def host_peaks(lora: LoraSettings | None) -> dict[str, Any]:
    """What malloc holds while a model of 8B's width is loaded, and merged, written and checked."""
    figures = {}
    for layers in (16, 32):
        start_afresh()
        config = LlamaConfig(num_hidden_layers=layers, **LLAMA_8B)
        write_empty_model(Path(f"base-{layers}"), config, torch.bfloat16)
        settings, tokenizer = ModelSettings(name=f"base-{layers}", lora=lora), tiny_tokenizer()
        with malloc_peak() as loading:
            model = build_trainable(settings, tokenizer, 64, 0, GPU, torch.bfloat16)
        how: dict[str, Any] = {"dtype": torch.bfloat16, "device": GPU}
        with malloc_peak() as exporting:
            folder, samples = Path(f"export-{layers}"), random_chats([64] * 4)
            export_trained(model, tokenizer, settings, folder, samples=samples, **how)
        figures[f"{layers} layers"] = {"load_gb": loading[0], "export_gb": exporting[0]}
    return figures


CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "8b": partial(steps, LlamaConfig(**LLAMA_8B), 4096, precision="pure-bf16"),
    "8b-lora": partial(steps, LlamaConfig(**LLAMA_8B), 131_072, LORA),
    "8b-qlora": partial(steps, LlamaConfig(**LLAMA_8B), 350_000, QLORA),
    "experts": partial(steps, Qwen3MoeConfig(num_hidden_layers=4), 4096),
    "70b-qlora": partial(stages, LlamaConfig(**LLAMA_70B), QLORA),
    "host-lora": partial(host_peaks, LORA),
    "host-qlora": partial(host_peaks, QLORA),
}


class _Mallinfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


@contextmanager
def malloc_peak() -> Iterator[list[float]]:
    """The rise in GB, sampled. The resident set would miss what is read from the stand-in, whose
    zeros are never touched."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo

    def held() -> int:
        counts = mallinfo().counts
        return counts[4] + counts[7]  # hblkhd and uordblks

    start, peak, done = held(), [0.0], threading.Event()

    def sample() -> None:
        while not done.wait(0.005):
            peak[0] = max(peak[0], round((held() - start) / 1e9, 2))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def _save_sparse(tensors: Mapping[str, torch.Tensor], path: str, metadata: Any = None) -> None:
    """Like safetensors, it holds all of a file's tensors on the host while it writes."""
    on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
    write_sparse(on_host, path)
    threading.Event().wait(0.02)  # long enough to be sampled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    logging.basicConfig(level="WARNING")
    for name in parser.parse_args().cases or CASES:
        with (
            TemporaryDirectory() as folder,
            chdir(folder),
            patch.object(Saver, "_write", lambda *given: deque(given[-1], 0) or None),
            patch.object(Saver, "damage_of", lambda *_: None),
            patch.object(Saver, "load", lambda *_: None),
            patch("transformers.modeling_utils.safe_save_file", _save_sparse),
            patch("shutil.disk_usage", lambda _: SimpleNamespace(free=2**40)),
            patch.object(hashing, "_hash", lambda path, *_: digest_of(path.stat().st_size, 32)),
        ):
            start_afresh()
            print(json.dumps({name: CASES[name]()}), flush=True)


if __name__ == "__main__":
    main()
