"""A GGUF file in llama.cpp's own server."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..data.store import Kind
from ..records import Answer
from ..scoring.response import Response
from .exchanges import Exchange
from .exporter import ExportSource, parsed_message
from .llama_cpp import SERVER, program, sampling_options
from .loopback import RequestError, Running, running


@contextmanager
def llama_server(file: Path, source: ExportSource, context: int) -> Iterator["LlamaServer"]:
    """The user's LLAMA_ variables are left out, as they could replace what is being tested."""
    options = f"--ctx-size {context} --parallel 1 --cache-ram 0 --offline --no-webui"
    options += f" {sampling_options(source.temperature)}"
    if threads := os.environ.get("OMP_NUM_THREADS"):
        options += f" --threads {threads}"
    environment = {name: text for name, text in os.environ.items() if not name.startswith("LLAMA_")}
    with running([program(SERVER), "--model", file, *options.split()], 0, environment) as server:
        yield LlamaServer(server, source.kind)


class LlamaServer:
    def __init__(self, server: Running, kind: Kind) -> None:
        self._ask, self._kind = server.ask, kind
        self._generated, self._seconds = 0, 0.0
        self.stop_token: str = self._ask("props")["eos_token"]

    @property
    def tokens_per_second(self) -> float | None:
        return self._generated / self._seconds if self._seconds else None

    def prompt_text(self, exchange: Exchange) -> str:
        if self._kind == "text":
            return str(exchange.prompt)
        chat = {"messages": exchange.messages, "tools": exchange.tools}
        return self._ask("apply-template", **chat)["prompt"]

    def prompt_ids(self, exchange: Exchange) -> list[int]:
        return self._ask("tokenize", content=self.prompt_text(exchange), add_special=True)["tokens"]

    def loss(self, context: list[int], token: int) -> float:
        """The server scores only what it generates, so it is made to generate `token`.

        The probability is the one before the bias. The context is cached from call to call.
        """
        forced = {"n_predict": 1, "n_probs": 1, "temperature": 0, "logit_bias": [[token, 1e4]]}
        result = self._ask("completion", prompt=context, samplers=["temperature"], **forced)
        scored = result.get("completion_probabilities")
        if not scored or scored[0]["id"] != token or scored[0]["logprob"] is None:
            return math.nan  # only logits that are not numbers resist the bias
        return -scored[0]["logprob"]

    def answer(self, exchange: Exchange, tokens: int, seed: int) -> Answer:
        asked = {"prompt": self.prompt_ids(exchange), "n_predict": tokens, "seed": seed % 2**31}
        try:
            result = self._ask("completion", return_tokens=True, **asked)
            stopped = result["stop_type"] == "eos"
            ids = result["tokens"][: -1 if stopped else None]
            text = self._ask("detokenize", tokens=ids)["content"]  # with its special tokens
        except RequestError:  # as when the model generates bytes that are not text
            return Answer(text="", ids=[], stopped=False)
        self._generated += result["timings"]["predicted_n"] - 1  # the first comes with the prefill
        self._seconds += result["timings"]["predicted_ms"] / 1000
        return Answer(text=text, ids=ids, stopped=stopped)

    def reply(self, exchange: Exchange, tokens: int, seed: int) -> tuple[Response, bool]:
        chat = {"messages": exchange.messages, "tools": exchange.tools}
        result = self._ask("v1/chat/completions", max_tokens=tokens, seed=seed % 2**31, **chat)
        (choice,) = result["choices"]
        return parsed_message(choice["message"]), choice["finish_reason"] != "length"
