"""Tests a Modelfile in Ollama: before training on a scripted model, then on the real one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ...errors import UserError
from ...evaluation.generation.suite import GenerationSuite
from ...records import Answer
from ..checks import exchanges_of, unserved
from ..exporter import ExportSource
from ..loopback import ServerError
from ..results import MODELFILE, CheckedFile
from ..scripted import CONTEXT, prompt_faults, template_faults
from .modelfile import Modelfile
from .server import OllamaServer, ollama_server


def refuse_unfit_modelfile(modelfile: Modelfile, source: ExportSource) -> None:
    try:
        faults = scripted_faults(modelfile, source)
    except ServerError as error:
        faults = [unserved(error)]
    if faults:
        raise UserError(
            f"Ollama would not serve this model as it is trained: {faults[0]}. "
            "Set export.modelfile: false, or data.template to another template."
        )


def scripted_faults(modelfile: Modelfile, source: ExportSource) -> list[str]:
    @contextmanager
    def serving(file: Path) -> Iterator[OllamaServer]:
        text = replace(modelfile, context=CONTEXT).text(f"./{file.name}")
        file.with_name(MODELFILE).write_text(text, "utf-8")
        with ollama_server(file.with_name(MODELFILE)) as server:
            yield server

    return list(template_faults(source, source.tokenizer.get_chat_template(), serving))


def check_modelfile(file: Path, source: ExportSource, suite: GenerationSuite) -> CheckedFile:
    checked = CheckedFile(
        name=file.name, variant="ollama", engine="Ollama", size=file.stat().st_size
    )
    try:
        with ollama_server(file) as server:
            faults = [*_length_faults(server, source)]
            faults += prompt_faults(source, server) if source.kind == "chat" else []
            replies = [
                server.reply(exchange, suite.max_new_tokens, seed)
                for seed, exchange in enumerate(exchanges_of(suite), suite.settings.seed)
            ]
    except ServerError as error:
        return checked.model_copy(update={"faults": [unserved(error)]})
    answers = [
        Answer(
            text=response.raw,
            ids=source.tokenizer.encode(response.raw, add_special_tokens=False),
            stopped=stopped,
        )
        for response, stopped in replies
    ]
    measured = {
        "faults": faults,
        "answers": suite.mark(answers, [response for response, _ in replies]),
        "tokens_per_second": server.tokens_per_second,
    }
    return checked.model_copy(update=measured)


def _length_faults(server: OllamaServer, source: ExportSource) -> Iterator[str]:
    """Asked first, while nothing is cached that Ollama could leave out of its count."""
    exchange = max(source.exchanges, key=lambda one: len(one.ids))
    if (length := server.prompt_length(exchange)) != len(exchange.ids):
        trained = len(exchange.ids)
        yield f"it reads {exchange.label} as {length:,} tokens, and training as {trained:,}"
