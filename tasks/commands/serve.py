"""Puts an experiment's export behind an OpenAI-compatible endpoint on loopback."""

import gc
import json
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ...training.data.store import Kind, TokenStore
from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.errors import UserError
from ...training.exporting.folder import ensure_processor_loads, merge_into, served_folder
from ...training.exporting.llama_cpp import SERVER, program, sampling_options
from ...training.exporting.loopback import Running, running
from ...training.exporting.results import Exports
from ...training.sampling.sampler import temperature_for
from ..evaluation.results import export_digest
from ..evaluation.serving import replaced_files_of
from ..launch.gpu_locks import one_device
from ..workspace.job import Job

log = logging.getLogger(__name__)


@contextmanager
def serving(job: Job, port: int, quantization: str | None) -> Iterator[tuple[Running, str]]:
    """The server, once it answers, and a command that calls it."""
    layout = job.layout
    if not layout.summary.exists() or not layout.tokens.exists():
        raise UserError(f"{layout.name} has no model yet. Run `fournee run {layout.name}`.")
    kind = TokenStore(layout.tokens / "test").kind
    file = _gguf_file(job, quantization and quantization.lower())
    log.info("Loading %s", (file or layout.model).relative_to(layout.root))
    with _llama_cpp(job, file, kind, port) if file else _transformers(job, port) as server:
        yield server, _curl(server.url, layout.name, kind)


def _gguf_file(job: Job, quantization: str | None) -> Path | None:
    layout, exports = job.layout, Exports.found_in(job.layout.export)
    files = [file for file in exports.gguf if quantization in (None, file.variant)]
    if files and exports.export == export_digest(layout):
        for fault in files[0].faults:
            log.warning("%s is not the model: %s.", files[0].name, fault)
        return layout.export / files[0].name
    if quantization:
        raise UserError(
            f"{layout.name} has no {quantization} file. "
            f"Make it with `fournee export {layout.name} --gguf {quantization}`."
        )
    return None


def _llama_cpp(job: Job, file: Path, kind: Kind, port: int) -> AbstractContextManager[Running]:
    temperature = temperature_for(kind, job.settings.generate.temperature)
    options = ["--alias", job.layout.name, *sampling_options(temperature).split(), "--offline"]
    return running([program(SERVER), "--model", file, *options], port)


@contextmanager
def _transformers(job: Job, port: int) -> Iterator[Running]:
    if not (find_spec("openai") and find_spec("fastapi")):
        raise UserError(
            "transformers' server needs the openai and fastapi packages. Install Fournée with its "
            "`serve` extra, or run `pip install openai fastapi`."
        )
    environment = os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    layout = job.layout
    replaced = replaced_files_of(job, load_tokenizer(layout.tokenizer))
    with (
        TemporaryDirectory() as scratch,
        served_folder(layout.model, replaced, Path(scratch)) as folder,
        one_device(job.settings.hardware.device) as device,
    ):
        merge_into(folder, job.settings.model.quantized, torch.device(device))
        ensure_processor_loads(folder)
        gc.collect()  # the server needs the memory of a merge
        torch.cuda.empty_cache()
        Path(scratch, layout.name).symlink_to(folder)  # a request names the model by its path
        command = [sys.executable, "-m", "transformers.cli.transformers", "serve", layout.name]
        with running([*command, "--device", device], port, environment, Path(scratch)) as server:
            yield server


def _curl(url: str, name: str, kind: Kind) -> str:
    path, asked = "completions", {"prompt": "The"}
    if kind == "chat":
        path, asked = "chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}
    body = json.dumps({"model": name, **asked, "max_tokens": 64})
    return shlex.join(
        ["curl", f"{url}/v1/{path}", "-H", "Content-Type: application/json", "-d", body]
    )
