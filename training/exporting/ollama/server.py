"""A Modelfile in an Ollama of our own, which shares no port and no model with the user's."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...data.shapes.turns import Message
from ...scoring.response import Response
from ..causes import cause_lines
from ..exchanges import Exchange
from ..exporter import parsed_message
from ..loopback import Running, ServerError, running

_MODEL = "fournee"


def has_ollama() -> bool:
    return shutil.which("ollama") is not None


@contextmanager
def ollama_server(modelfile: Path) -> Iterator["OllamaServer"]:
    """Ollama copies the weights, so its folder lies beside them and not in /tmp."""
    with TemporaryDirectory(prefix=".ollama-", dir=modelfile.parent.absolute()) as home:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("OLLAMA_")}
        environment = inherited | {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_NO_CLOUD": "1"}
        with running(
            ["ollama", "serve"],
            0,
            environment,
            address_variable="OLLAMA_HOST",
            health="api/version",
        ) as server:
            created = subprocess.run(
                ["ollama", "create", _MODEL, "--file", modelfile],
                env=environment | {"OLLAMA_HOST": server.url},
                capture_output=True,
                check=False,
            )
            if created.returncode:
                cause = cause_lines(created.stderr.decode(errors="replace"))[-1:]
                raise ServerError(f"`ollama create` failed: {''.join(cause)}")
            yield OllamaServer(server)


class OllamaServer:
    def __init__(self, server: Running) -> None:
        self.url, self._ask = server.url, server.ask
        self._generated, self._nanoseconds = 0, 0

    @property
    def tokens_per_second(self) -> float | None:
        return 1e9 * self._generated / self._nanoseconds if self._nanoseconds else None

    def prompt_text(self, exchange: Exchange, think: bool | None = None) -> str:
        result = self._chat(exchange, {}, think=think, truncate=False, _debug_render_only=True)
        return result["_debug_info"]["rendered_template"]

    def prompt_length(self, exchange: Exchange) -> int:
        """In tokens, after any cut. Ollama shows no ids."""
        return self._chat(exchange, {"num_predict": 1})["prompt_eval_count"]

    def reply(self, exchange: Exchange, tokens: int, seed: int) -> tuple[Response, bool]:
        result = self._chat(exchange, {"num_predict": tokens, "seed": seed % 2**31})
        self._generated += result.get("eval_count", 0)
        self._nanoseconds += result.get("eval_duration", 0)
        return parsed_message(result["message"]), result.get("done_reason") == "stop"

    def _chat(self, exchange: Exchange, options: dict[str, int], **more: Any) -> dict[str, Any]:
        if threads := os.environ.get("OMP_NUM_THREADS"):
            options = options | {"num_thread": int(threads)}
        chat = {"messages": list(map(_message, exchange.messages)), "tools": exchange.tools}
        return self._ask("api/chat", model=_MODEL, stream=False, options=options, **chat, **more)


def _message(turn: Message) -> Message:
    return turn | {"thinking": turn.get("reasoning_content", "")}
