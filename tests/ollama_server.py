"""A real Ollama on loopback, with a home of its own."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from urllib.request import Request

from fournee.training.exporting.loopback import HOST, direct
from tests.workspaces import ending, wait_until


@dataclass
class Ollama:
    env: dict

    def create(self, name, modelfile):
        command = ["ollama", "create", name, "--file", modelfile]
        created = subprocess.run(command, env=self.env, capture_output=True, text=True, check=False)
        assert created.returncode == 0, created.stderr[-500:]

    def chat(self, name, messages, **options):
        return self.ask("api/chat", model=name, messages=messages, stream=False, **options)

    def rendered(self, name, messages):
        shown = self.chat(name, messages, _debug_render_only=True)
        return shown["_debug_info"]["rendered_template"]

    def ask(self, path, **body):
        url = f"http://{self.env['OLLAMA_HOST']}/{path}"
        with direct.open(Request(url, json.dumps(body).encode() if body else None)) as response:
            return json.load(response)

    def is_up(self):
        with suppress(OSError):
            return self.ask("api/version")


@contextmanager
def running_ollama():
    with socket.create_server((HOST, 0)) as free:
        host = f"{HOST}:{free.getsockname()[1]}"
    with TemporaryDirectory() as home:
        own = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
        ollama, quiet = Ollama(os.environ | own), subprocess.DEVNULL
        server = subprocess.Popen(
            ["ollama", "serve"], env=ollama.env, stdout=quiet, stderr=quiet, start_new_session=True
        )
        with ending(server):
            try:
                wait_until(ollama.is_up, 120)
                yield ollama
            finally:
                server.terminate()  # its runners are in process groups of their own
                server.wait()
