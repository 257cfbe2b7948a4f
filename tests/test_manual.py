"""The manual's commands, typed as they stand by a new user whose Hub has only tiny models."""

import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager

import httpx
import psutil
import pytest
import yaml

from fournee.flows.sign_in import Login
from tests.doc_pages import DEFAULT_URL, blocks
from tests.homes import make_home
from tests.hub_server import running_hub
from tests.servable import needs_llama_cpp, piece_tokenizer
from tests.tiny import CHATML, tiny_model, write_chats
from tests.workspaces import BIN, ask, ending, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.drill, pytest.mark.xdist_group("manual")]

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


def commands(block):
    lines = block.replace("\\\n", "").splitlines()
    return [line for line in lines if not line.startswith(("#", *INSTALLING))]


class User:
    """Somebody with a new home folder, who has installed Fournée and signed in to the Hub."""

    def __init__(self, home, hub):
        self.home = self.folder = home
        self.environment = {name: os.environ[name] for name in GUARDS} | hub.environment()
        self.environment |= {"HOME": str(home), "PATH": f"{BIN}:/usr/bin:/bin"}
        make_home(home)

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
            said = process.communicate(lines, timeout=900)[0]
        assert process.returncode == 0, f"$ {command}\n{said}"
        if moved := re.search(r"&& cd (\S+)", command):
            self.folder /= moved[1]
        return said

    @contextmanager
    def leaves_running(self, command, ready):
        """Until Ctrl-C, which has to end it and all that it started."""
        with self.terminal(command) as process:
            said = ""
            while ready not in said:
                said += (line := process.stdout.readline())
                assert line, f"$ {command}\n{said}"
            yield said
            family = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, signal.SIGINT)
            said = process.communicate(timeout=300)[0]
            assert process.returncode == 0, said
            assert not psutil.wait_procs(family, timeout=30)[1]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("published"), piece_tokenizer()
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    tiny_model(num_hidden_layers=1, max_position_embeddings=8192).save_pretrained(folder)
    with running_hub() as hub:
        for name in ("SmolLM2-135M-Instruct", "SmolLM3-3B"):
            hub.host(f"HuggingFaceTB/{name}", folder)
        yield hub


@pytest.fixture(scope="module")
def user(tmp_path_factory, hub):
    """One who has followed the README as far as a workspace with the experiment `mine`."""
    user = User(tmp_path_factory.mktemp("home"), hub)
    (making,) = commands(blocks("README.md", "sh")[1])
    user.types(making)
    with (user.folder / "params.yaml").open("a", encoding="utf-8") as params:
        params.write(blocks("README.md", "yaml")[0])
    write_chats(user.folder / "chats.jsonl", 60)
    return user


@needs_llama_cpp
def test_the_readme_leads_to_a_model_that_answers(user):
    *steps, serving = commands(blocks("README.md", "sh")[2])
    for command in steps:
        user.types(command, "Bonjour\n")
    assert (user.folder / "outputs/mine/report.html").exists()
    with user.leaves_running(serving, "until Ctrl-C") as said:
        url = re.search(r"http://\S+/v1", said)[0]
        question = {"messages": [{"role": "user", "content": "Bonjour"}], "max_tokens": 4}
        answer = httpx.post(f"{url}/chat/completions", json=question, trust_env=False, timeout=60)
        (example,) = (code for code in blocks("docs/serving.md", "python") if DEFAULT_URL in code)
        # Unbounded, a random model generates invalid UTF-8, which llama-server refuses to send.
        exec(example.replace(DEFAULT_URL, url).replace("create(", "create(max_tokens=4, "), {})
    assert answer.json()["choices"][0]["message"]["role"] == "assistant"


def test_a_deployment_is_run_from_another_terminal_with_nothing_exported(user, hub):
    path = user.folder / "params.yaml"
    params = yaml.safe_load(path.read_text("utf-8"))
    small = {  # of a size for a CPU, and still that preset's model
        "model": {"name": "HuggingFaceTB/SmolLM3-3B"},
        "data": {"source": "chats.jsonl"},
        "train": {"steps": 2},
    }
    params["presets"] = {"large-batch": small}
    path.write_text(yaml.safe_dump(params), "utf-8")
    up, *deployments = commands(blocks("docs/unattended.md", "sh")[0])
    with user.leaves_running(up, "deployment run") as said:
        login = Login.read(user.folder)
        assert login.password not in said  # this is no terminal, so it may be somebody's log
        assert "prefect.toml" not in user.types("git status --short")
        for number, command in enumerate(deployments, start=1):
            user.types(command)
            runs = wait_until(lambda number=number: ended(login, number), 900)
            assert {run["state_name"] for run in runs} == {"Completed"}, runs
        registered = {one["name"]: one for one in ask(login, "deployments/filter")}
        assert set(registered) == {"demo", "large-batch", "multi-pass", "run"}
        assert [night["active"] for night in registered["multi-pass"]["schedules"]] == [False]
    assert not os.path.lexists(user.folder / "prefect.toml")
    for name in ("large-batch", "mine"):
        assert (user.folder / "outputs" / name / "push.json").exists()


def ended(login, count):
    time.sleep(1)
    runs = [run for run in ask(login, "flow_runs/filter") if run["deployment_id"]]
    return sum(bool(run["end_time"]) for run in runs) == count and runs
