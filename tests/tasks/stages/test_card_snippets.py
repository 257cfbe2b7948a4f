"""Each way to run a published model, as its card and `fournee serve` offer it."""

import os
import re
import shlex
import subprocess
import sys

import pytest
from openai import OpenAI

from fournee.tasks.commands.serve import serving
from fournee.training.exporting.llama_cpp import program
from fournee.training.exporting.loopback import running
from fournee.training.exporting.ollama.server import has_ollama
from tests.finished import ANSWER, TRAINING, run_stages
from tests.ollama_server import running_ollama
from tests.servable import needs_llama_cpp, piece_tokenizer, servable_workspace
from tests.tiny import write_chats
from tests.training.models.bases import tiny
from tests.workspaces import make_workspace

pytestmark = [pytest.mark.slow, pytest.mark.drill]

REPO = "baker/loaf"
LATER = ["evaluate", "generate", "export", "report", "push"]
QUICK = {
    "train": {"steps": 2},
    "data": {"max_length": 128, "test_size": 2, "validation_size": 0},
    "checkpoint": {"every": "never"},
    "evaluate": {"metrics": []},
    "generate": {"max_new_tokens": 2, "tests": ["sel"]},
    "gates": {"min_tests": 0, "beats_base": False},
}
HELLO = [{"role": "user", "content": "Hello"}]


def snippets(hub, repo, language):
    return re.findall(
        rf"```{language}\n(.*?)```", hub.repos[repo].files["README.md"].decode(), re.S
    )


def trained(folder, family, **settings):
    folder.mkdir()
    tiny(family).save_pretrained(folder / "base")
    piece_tokenizer().save_pretrained(folder / "base")
    data = write_chats(folder / "chats.jsonl", 12)
    workspace = make_workspace(folder / "workspace", folder / "base", data, tiny=QUICK | settings)
    run_stages(workspace, TRAINING)
    return workspace


def test_the_python_snippets_run_and_a_multimodal_adapter_is_served(
    hub, tmp_path, caplog, monkeypatch
):
    grown = {"tokenizer": {"special_tokens": [f"<|{n}|>" for n in range(40)]}}
    runs = {
        "merged": ("llama", {"model": {"lora": {"dora": True}}} | grown),
        "vision": ("mistral3", {"model": {"lora": {}}}),
        "adapter": ("mistral3", {"model": {"lora": {"export": "adapter"}}}),
    }
    code, workspaces = [], {}
    for name, (family, settings) in runs.items():
        workspaces[name] = trained(tmp_path / name, family, **settings)
        run_stages(workspaces[name], LATER, [f"push.repo=baker/{name}"])
        hub.host(f"baker/{name}-base", tmp_path / name / "base")
        found = snippets(hub, f"baker/{name}", "python")
        code += [one.replace("path/to/base", f"baker/{name}-base") for one in found]
    refusal = "vLLM will refuse the adapter, which is a DoRA adapter and holds trained token"
    assert (
        refusal in caplog.text and refusal in hub.repos["baker/merged"].files["README.md"].decode()
    )
    assert b"vLLM" not in hub.repos["baker/adapter"].files["README.md"]

    environment = os.environ | hub.environment() | {"HF_HOME": str(tmp_path / "home")}
    environment.pop("HF_HUB_OFFLINE", None)
    each_alone = f"for snippet in {code!r}: exec(snippet, {{}})"
    command = [sys.executable, "-c", each_alone]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr[-2000:]
    assert ran.stdout.count("Hello") == len(code) == 5

    monkeypatch.chdir(workspaces["adapter"].root)
    with serving(run_stages(workspaces["adapter"], []), 0, None) as (server, _):
        client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        answer = client.chat.completions.create(model="tiny", messages=HELLO, max_tokens=2)
    assert answer.usage.completion_tokens == 2


@needs_llama_cpp
def test_the_shell_snippets_run(hub, tmp_path_factory, tmp_path):
    settings = ["export.gguf=q8_0", "export.tokens=64", f"push.repo={REPO}"]
    run_stages(servable_workspace(tmp_path_factory), LATER[2:], settings)
    with_llama_cpp, with_ollama = snippets(hub, REPO, "sh")
    own = {"HOME": str(tmp_path), "HF_HOME": str(tmp_path), "LLAMA_CACHE": str(tmp_path)}
    own |= hub.environment() | {"MODEL_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}

    name, *options = shlex.split(with_llama_cpp)
    with running([program(name), *options, "--threads", "1"], 0, os.environ | own) as server:
        answered = server.ask("v1/chat/completions", messages=HELLO)
    assert answered["choices"][0]["message"]["content"] == ANSWER

    if has_ollama():
        with running_ollama() as ollama:
            how = {"env": ollama.env | own, "cwd": tmp_path, "input": "Hello", "text": True}
            assert ANSWER in subprocess.check_output(["sh", "-ec", with_ollama], **how)
