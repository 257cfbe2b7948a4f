"""Train three fine-tunes of SmolLM2-135M, and put their generation tests to every engine.

    pip install --no-deps --target OLD 'transformers==4.57.*' 'tokenizers==0.22.*' \\
        'huggingface_hub==0.36.*'
    python -m benchmarks.engines WORKSPACE OLD [--only NAME]...

It needs llama.cpp, and Ollama on PATH. A second run in WORKSPACE trains nothing. Exits with 1 if
an engine passes too few tests, or reads another number of prompt tokens than training did.
"""

import argparse
import shutil
import sys
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import yaml

from fournee.tasks.evaluation.generation_tests import generation_suite
from fournee.tasks.workspace.job import Job
from fournee.tasks.workspace.resolved import load_job
from fournee.training.data.tokens.tokenizer import load_tokenizer
from fournee.training.evaluation.generation.results import Generations
from fournee.training.evaluation.results.gates import tests_needed
from fournee.training.exporting.results import Exports
from fournee.training.records import Answer
from tests.workspaces import Workspace

from . import engines

HERE = Path(__file__).parent
ADDED = yaml.safe_load((HERE / "params.yaml").read_bytes())


def prepare(root: Path) -> Workspace:
    workspace = Workspace(root)
    if not (root / "params.yaml").exists():
        root.mkdir(parents=True, exist_ok=True)
        workspace.fournee("init", root)
        params = yaml.safe_load((root / "params.yaml").read_bytes())
        params["experiments"] |= ADDED
        (root / "params.yaml").write_text(yaml.safe_dump(params))
        shutil.copy(HERE / "new-tokens.jinja", root)
    return workspace


def trials(workspace: Workspace, name: str, old: Path) -> Iterator[tuple[str, engines.Engine]]:
    layout = workspace.layout(name)
    workspace.fournee("run", name, "--until", "train", timeout=None)
    workspace.fournee("export", name, timeout=None)
    yield "transformers 4.57", engines.old_transformers(layout.model, old)
    yield "fournee serve, by transformers", engines.fournee_serve(workspace, name)
    others = ["--gguf=q4_k_m"] if name == "demo" else []
    workspace.fournee("export", name, "--gguf=q8_0", *others, timeout=None, check=False)
    yield "Ollama, q8_0", engines.ollama(layout.export / "Modelfile")
    yield "fournee serve, q8_0", engines.fournee_serve(workspace, name)


def examine(job: Job, label: str, engine: engines.Engine) -> bool:
    suite = generation_suite(job, load_tokenizer(job.layout.tokenizer))
    prompts = [case.prompt for case in suite.cases]
    chats = [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts]
    replies = engine(chats, suite.max_new_tokens)
    marked = suite.mark([Answer(text=r.text, ids=[], stopped=r.stopped) for r in replies])
    lengths = [len(suite.encode(prompt)) for prompt in prompts]
    read = [reply.prompt_tokens for reply in replies]
    passed = sum(answer.passed for answer in marked)
    note = "prompts as in training" if read == lengths else f"prompts of {read}, not {lengths}"
    print(f"{job.layout.name}: {label}: {passed} of {len(marked)} pass, {note}", flush=True)
    needed = tests_needed(job.settings.gates, Generations.read(job.layout.generations))
    return read == lengths and passed >= (needed or 0)


def files_pass(job: Job) -> bool:
    """What the export stage itself found in llama-server."""
    exports, model = Exports.found_in(job.layout.export), Generations.read(job.layout.generations)
    name, needed = job.layout.name, tests_needed(job.settings.gates, model) or 0
    print(f"{name}: the model: {model.passed} of {model.total} pass, loss {exports.loss:.4f}")
    for file in exports.files:
        print(
            f"{name}: {file.engine}, {file.variant}: {file.passed} of {model.total} pass, loss "
            f"{file.loss:.4f}, {file.size / 1e6:.0f} MB, faults: {file.faults or 'none'}"
        )
    first = exports.files[0]
    return first.passed >= needed and not any(file.faults for file in exports.files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("old", type=Path, help="a folder that holds transformers 4.57")
    parser.add_argument("--only", action="append", choices=["demo", *ADDED])
    options = parser.parse_args()
    workspace, old, verdicts = prepare(options.workspace.resolve()), options.old.resolve(), []
    with chdir(workspace.root):
        for name in options.only or ["demo", *ADDED]:
            for label, engine in trials(workspace, name, old):
                verdicts.append(examine(load_job(workspace.root, name), label, engine))
            verdicts.append(files_pass(load_job(workspace.root, name)))
    sys.exit(not all(verdicts))


main()
