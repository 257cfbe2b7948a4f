"""Each engine, asked as users ask it. Templates, stops and sampling are left at their defaults."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from openai import OpenAI

from tests.ollama_server import running_ollama
from tests.workspaces import Workspace, ending

Chat = Any
_THREADS = 1  # llama.cpp's spin while they wait, and crawl on a busy machine


class Reply(NamedTuple):
    text: str
    stopped: bool
    prompt_tokens: int


Engine = Callable[[list[Chat], int], list[Reply]]

_OLD_TRANSFORMERS = """
import json, sys, transformers
assert transformers.__version__.startswith("4.57."), transformers.__version__
folder, chats, limit = json.load(sys.stdin)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
for chat in chats:
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(prompt, max_new_tokens=limit)[0, prompt.shape[1] :].tolist()
    stopped = written[-1] == tokenizer.eos_token_id
    print(json.dumps([tokenizer.decode(written[: -stopped or None]), stopped, prompt.shape[1]]))
"""


def old_transformers(model: Path, packages: Path) -> Engine:
    def ask(chats: list[Chat], limit: int) -> list[Reply]:
        lines = subprocess.check_output(
            [sys.executable, "-c", _OLD_TRANSFORMERS],
            input=json.dumps([str(model), chats, limit]),
            env=os.environ | {"PYTHONPATH": str(packages)},
            text=True,
        )
        return [Reply(*json.loads(line)) for line in lines.splitlines()]

    return ask


def ollama(modelfile: Path) -> Engine:
    def ask(chats: list[Chat], limit: int) -> list[Reply]:
        with running_ollama() as server:
            server.create("tuned", modelfile)
            options = {"num_predict": limit, "num_thread": _THREADS}
            answers = [server.chat("tuned", chat, options=options) for chat in chats]
        return [
            Reply(a["message"]["content"], a["done_reason"] == "stop", a["prompt_eval_count"])
            for a in answers
        ]

    return ask


def fournee_serve(workspace: Workspace, name: str) -> Engine:
    """It is streamed from, and must leave nothing running after Ctrl-C."""

    def ask(chats: list[Chat], limit: int) -> list[Reply]:
        env = {"LLAMA_ARG_THREADS": str(_THREADS)}
        command = workspace.start("fournee", "serve", name, "--port=0", env=env, stderr=None)
        with ending(command):
            assert command.stdout
            (url,) = re.findall(r"http://\S+/v1", command.stdout.readline())
            client = OpenAI(base_url=url, api_key="unused")
            replies = [_streamed(client, name, chat, limit) for chat in chats]
            children = psutil.Process(command.pid).children(recursive=True)
            os.killpg(command.pid, signal.SIGINT)
            status, (_, left) = command.wait(60), psutil.wait_procs(children, 10)
        if status or any(child.status() != psutil.STATUS_ZOMBIE for child in left):
            sys.exit(f"After Ctrl-C, fournee serve ended with {status} and left {left}.")
        return replies

    return ask


def _streamed(client: OpenAI, name: str, chat: Chat, limit: int) -> Reply:
    chunks = list(
        client.chat.completions.create(
            model=name,
            messages=chat,
            max_tokens=limit,
            stream=True,
            stream_options={"include_usage": True},
        )
    )
    choices = [choice for chunk in chunks for choice in chunk.choices]
    text = "".join(choice.delta.content or "" for choice in choices)
    read = max(chunk.usage.prompt_tokens for chunk in chunks if chunk.usage)
    return Reply(text, choices[-1].finish_reason == "stop", read)
