"""A GGUF file in llama.cpp's own server."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request

from ..data.store import Kind
from ..errors import UserError
from ..evaluation.generation.cases import Case, Prompt
from ..records import Answer
from .llama_cpp import DO_WITHOUT, SERVER, program
from .loopback import Running, ServerError, direct, running

_TIMEOUT_SECONDS = 3600  # a large model on a small CPU


@contextmanager
def llama_server(file: Path, kind: Kind, context: int) -> Iterator["LlamaServer"]:
    options = f"--ctx-size {context} --parallel 1 --cache-ram 0 --special"
    if threads := os.environ.get("OMP_NUM_THREADS"):
        options += f" --threads {threads}"
    with _started("--model", file, *options.split()) as server:
        yield LlamaServer(server, kind)


def refuse_unfit_template(file: Path) -> None:
    """llama.cpp knows only part of Jinja. Its server tries a template even if it has no model."""
    try:
        with _started("--chat-template-file", file):
            pass
    except ServerError as error:
        # Its refusal repeats the whole template, before or after the line that says why.
        log = error.output.replace(file.read_text("utf-8"), "")
        cause = re.search(r"(?m)^(?:Error|\w+: error): (.+)", log)
        raise UserError(
            f"llama.cpp cannot run this model's chat template ({cause[1] if cause else error}). "
            f"Set data.template to another, or {DO_WITHOUT}"
        ) from None


def _started(*options: str | Path) -> AbstractContextManager[Running]:
    """The user's LLAMA_ variables are left out, as they could replace what is being tested."""
    environment = {name: text for name, text in os.environ.items() if not name.startswith("LLAMA_")}
    return running([program(SERVER), *options, "--offline", "--no-webui"], 0, environment)


class LlamaServer:
    def __init__(self, server: Running, kind: Kind) -> None:
        self._server, self._kind = server, kind
        self._written, self._seconds = 0, 0.0
        self.stop_token: str = self._ask("props")["eos_token"]

    @property
    def tokens_per_second(self) -> float | None:
        return self._written / self._seconds if self._seconds else None

    def prompt_ids(self, prompt: Prompt, tools: list[dict[str, Any]] | None = None) -> list[int]:
        if self._kind == "chat":
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            offered = {"tools": tools} if tools else {}
            prompt = self._ask("apply-template", messages=turns, **offered)["prompt"]
        return self._ask("tokenize", content=prompt, add_special=True)["tokens"]

    def loss(self, context: list[int], token: int) -> float:
        """The server scores only what it writes, so it is made to write `token`.

        The probability is the one before the bias. The context is cached from call to call.
        """
        forced = {"n_predict": 1, "n_probs": 1, "temperature": 0, "logit_bias": [[token, 1e4]]}
        written = self._ask("completion", prompt=context, samplers=["temperature"], **forced)
        scored = written.get("completion_probabilities")
        if not scored or scored[0]["id"] != token or scored[0]["logprob"] is None:
            return math.nan  # only logits that are not numbers resist the bias
        return -scored[0]["logprob"]

    def answer(self, case: Case, tokens: int, temperature: float, seed: int) -> Answer:
        ids = self.prompt_ids(case.prompt, case.tools)
        how = {"temperature": temperature, "seed": seed % 2**31, "samplers": ["temperature"]}
        try:
            written = self._ask(
                "completion", prompt=ids, n_predict=tokens, return_tokens=True, **how
            )
        except _Refusal:  # as when the model writes bytes that are no text
            return Answer(text="", ids=[], stopped=False)
        self._written += written["timings"]["predicted_n"] - 1  # the first comes with the prompt
        self._seconds += written["timings"]["predicted_ms"] / 1000
        text, ids = written["content"], written["tokens"]
        if written["stop_type"] != "eos":
            return Answer(text=text, ids=ids, stopped=False)
        stop = self._ask("detokenize", tokens=ids[-1:])["content"]
        return Answer(text=text.removesuffix(stop), ids=ids[:-1], stopped=True)

    def _ask(self, path: str, **body: Any) -> Any:
        data = json.dumps(body).encode() if body else None
        request = Request(f"{self._server.url}/{path}", data, {"Content-Type": "application/json"})
        try:
            with direct.open(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.load(response)
        except HTTPError as error:
            said = error.read().decode(errors="replace")[:300]
            raise _Refusal(f"llama-server answered {error.code} to /{path}: {said}") from None
        except OSError as error:
            raise self._server.failure() from error


class _Refusal(ServerError):
    """The server lives on, but failed at one request."""
