"""A new user who follows a page of the manual as it stands, and whose Hub has only tiny models."""

import os
import random
import re
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import psutil

from tests.doc_pages import DEFAULT_URL, all_blocks
from tests.homes import make_home
from tests.hub_server import running_hub
from tests.servable import piece_tokenizer
from tests.tiny import CHATML, tiny_model
from tests.workspaces import BIN, ending

# These only keep a test from reaching a cloud, and from taking the other tests' cores.
GUARDS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_EC2_METADATA_DISABLED",
    "AWS_ENDPOINT_URL",
    "DO_NOT_TRACK",
    "OMP_NUM_THREADS",
)
INSTALLING = ("make ", "pip install")  # CI itself and test_install.py do these
COPIES = 30


def commands(block):
    lines = (re.sub(r"(^|\s+)# .*", "", line) for line in block.replace("\\\n", "").splitlines())
    return [line for line in lines if line and not line.startswith(INSTALLING)]


def many_rows(block):
    """A page shows a few rows of a data file. Each copy of them adds 1 to their long numbers."""
    rows = block.text.splitlines(keepends=True)
    header = rows.pop(0) if block.language == "csv" else ""
    return header + "".join(
        re.sub(r"\d{3,}", lambda number, copy=copy: str(int(number[0]) + copy), "".join(rows))
        for copy in range(COPIES)
    )


class User:
    """Somebody with a new home folder, who has installed Fournée and signed in to the Hub."""

    def __init__(self, home, hub):
        self.home = self.folder = home
        self.environment = {name: os.environ[name] for name in GUARDS} | hub.environment()
        self.environment |= {"HOME": str(home), "PATH": f"{BIN}:/usr/bin:/bin"}
        make_home(home)

    def follow(self, page):
        """Saves the page's titled blocks, and runs its shell and Python. Returns the output."""
        printed, url = "", None
        with ExitStack() as servers:
            for block in all_blocks(page):
                if block.file:
                    self.saves(block)
                elif block.language == "python":
                    assert url, f"{page} starts no server before its Python"
                    printed += self.types("python -", block.text.replace(DEFAULT_URL, url))
                elif block.language == "sh":
                    for command in commands(block.text):
                        if command.startswith("fournee serve"):  # another test may have its port
                            serving = self.leaves_running(f"{command} --port 0", "until Ctrl-C")
                            url = re.search(r"http://\S+/v1", servers.enter_context(serving))[0]
                        else:
                            printed += self.types(command, "Is order 1057 ready?\n")
        return printed

    def saves(self, block):
        text = many_rows(block) if block.language in ("csv", "jsonl") else block.text
        with (self.folder / block.file).open("a", encoding="utf-8") as file:
            file.write(text)

    @contextmanager
    def terminal(self, command):
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        options = {"cwd": self.folder, "env": self.environment, "start_new_session": True}
        with ending(
            subprocess.Popen(["bash", "-c", command], text=True, **streams, **options)
        ) as it:
            yield it

    def types(self, command, lines=""):
        with self.terminal(command) as process:
            printed = process.communicate(lines, timeout=900)[0]
        print(f"$ {command}\n{printed}")
        assert process.returncode == 0, command
        if moved := re.search(r"&& cd (\S+)", command):
            self.folder /= moved[1]
        return printed

    @contextmanager
    def leaves_running(self, command, ready):
        """Until Ctrl-C, which has to end it and all that it started."""
        with self.terminal(command) as process:
            printed = ""
            while ready not in printed:
                printed += (line := process.stdout.readline())
                assert line, f"$ {command}\n{printed}"
            yield printed
            family = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, signal.SIGINT)
            printed = process.communicate(timeout=300)[0]
            assert process.returncode == 0, printed
            assert not psutil.wait_procs(family, timeout=30)[1]


@contextmanager
def tiny_hub(folder):
    """A loopback Hub with a tiny model under each name that the manual uses."""
    tokenizer = piece_tokenizer()
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    _answering_with_digits(tokenizer).save_pretrained(folder)
    with running_hub() as hub:
        for name in ("SmolLM2-135M-Instruct", "SmolLM3-3B"):
            hub.host(f"HuggingFaceTB/{name}", folder)
        yield hub


def _answering_with_digits(tokenizer):
    """It says a digit and stops, so its answers are quick to sample and their rewards differ."""
    import torch

    model = tiny_model(num_hidden_layers=1, hidden_size=64, max_position_embeddings=8192)
    optimizer, draw = torch.optim.AdamW(model.parameters(), lr=5e-3), random.Random(0)
    for _ in range(60):
        chats = [
            [
                {"role": "user", "content": "".join(draw.choices("bcdfghou 0123456789?.", k=24))},
                {"role": "assistant", "content": draw.choice("357")},
            ]
            for _ in range(4)
        ]
        ids = tokenizer.apply_chat_template(chats, return_tensors="pt")["input_ids"]
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
