"""GGUF files, which llama.cpp and Ollama serve. llama.cpp's own tools write them."""

import copy
import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoConfig

from ..errors import UserError
from ..models.portable import make_portable
from . import llama_cpp
from .checks import unserved
from .exchanges import difference
from .exporter import ExportSource, Server
from .llama_server import llama_server
from .loopback import ServerError
from .scripted import CONTEXT, template_faults
from .sentencepiece_file import sentencepiece_file

log = logging.getLogger(__name__)

# llama-server hands these to every template, which overrides the defaults that training used.
_IMPOSED = ("enable_thinking", "date_string", "datetime")
_DEFAULT_ROPE_BASE = 10_000


@dataclass(frozen=True)
class GgufExporter:
    quantizations: Sequence[str]
    engine = llama_cpp.SERVER

    def refuse_unfit(self, source: ExportSource) -> None:
        llama_cpp.require_llama_cpp()
        if source.kind == "chat" and (faults := scripted_faults(source)):
            raise UserError(
                f"llama.cpp cannot run this model's chat template as training does: {faults[0]}. "
                f"Set data.template to another, or {llama_cpp.DO_WITHOUT}"
            )
        with _staged(source, source.folder) as staged:
            converted, final = staged / "converted.gguf", staged / "final.gguf"
            llama_cpp.convert(staged, converted, "--vocab-only", "--outtype=f16")
            llama_cpp.quantize(converted, final, "f16", _metadata(source))
            text, ids = _sample_text(source)
            if (served := llama_cpp.tokenize(final, text)) != ids:
                theirs, ours = map(
                    source.tokenizer.convert_ids_to_tokens, difference(served, ids)[1:]
                )
                raise UserError(
                    "llama.cpp would turn this model's prompts into other ids than training does "
                    f"({theirs} for {ours}), so {llama_cpp.DO_WITHOUT}"
                )

    def write(self, source: ExportSource, folder: Path) -> dict[str, Path]:
        llama_cpp.require_llama_cpp()
        files = {name: folder / f"model-{name}.gguf" for name in self.quantizations}
        with _staged(source, folder) as staged:
            log.info("Converting the model to GGUF")
            whole = staged / "whole.gguf"
            llama_cpp.convert(staged, whole, "--outtype=auto")  # bf16 weights stay exact
            for name, file in files.items():
                llama_cpp.quantize(whole, file, name, _metadata(source))
        return files

    def faults(self, file: Path, source: ExportSource) -> Iterator[str]:
        """Short chats can hide both: a wrong RoPE base, and the server's stand-in template."""
        from gguf import GGUFReader

        fields = GGUFReader(file).fields
        if source.kind == "chat" and "tokenizer.chat_template" not in fields:
            yield "it has no chat template"
        config = AutoConfig.from_pretrained(source.folder).get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        rope = rope.get("full_attention") or rope
        written = fields.get(f"{fields['general.architecture'].contents()}.rope.freq_base")
        base = written.contents() if written else _DEFAULT_ROPE_BASE
        # The converter folds a dynamic scaling into the base.
        trained = None if rope.get("rope_type") == "dynamic" else rope.get("rope_theta")
        if trained and not math.isclose(base, trained, rel_tol=1e-6):
            yield f"its RoPE base is {base:,.0f}, and the model's is {trained:,.0f}"

    def serving(
        self, file: Path, source: ExportSource, context: int
    ) -> AbstractContextManager[Server]:
        return llama_server(file, source, context)


def scripted_faults(source: ExportSource) -> list[str]:
    """llama.cpp knows only part of Jinja, and works out from a template how to parse answers."""
    template = gguf_template(source)
    try:
        serving = partial(llama_server, source=source, context=CONTEXT)
        return list(template_faults(source, template, serving))
    except ServerError as error:
        # Its refusal repeats the whole template, before or after the line that says why.
        output = error.output.replace(template, "")
        cause = re.search(r"(?m)^(?:Error|\w+: error): (.+)", output)
        return [cause[1] if cause else unserved(error)]


def _sample_text(source: ExportSource) -> tuple[str, list[int]]:
    """One text, since each costs a process, and its ids."""
    if source.kind == "text":
        return str(source.exchanges[0].prompt), source.exchanges[0].ids
    text = "".join(source.text_of(one.messages, one.tools) for one in source.exchanges)
    opening = (
        "" if source.opening is None else source.tokenizer.convert_ids_to_tokens(source.opening)
    )
    return text, source.tokenizer.encode(opening + text, add_special_tokens=False, verbose=False)


@contextmanager
def _staged(source: ExportSource, within: Path) -> Iterator[Path]:
    """The model as the converter is to see it. The weights are linked, not copied."""
    with TemporaryDirectory(prefix=".staged-", dir=within) as scratch:
        staged = Path(scratch, "model")  # the converter writes this name into the file
        staged.mkdir()
        for pattern in ("config.json", "generation_config.json", "model*.safetensors*"):
            for file in source.folder.glob(pattern):
                (staged / file.name).symlink_to(file.resolve())
        tokenizer = copy.deepcopy(source.tokenizer)
        if source.kind == "chat":
            tokenizer.chat_template = gguf_template(source)
        tokenizer.save_pretrained(staged)
        make_portable(staged)
        if pieces := sentencepiece_file(tokenizer):
            (staged / "tokenizer.model").write_bytes(pieces)
            added = tokenizer.added_tokens_decoder.items()
            plain = {token.content: number for number, token in added if not token.special}
            (staged / "added_tokens.json").write_text(json.dumps(plain))
        yield staged


def gguf_template(source: ExportSource) -> str:
    """The chat template, with llama-server's variables made those of transformers."""
    template, question = source.tokenizer.get_chat_template(), source.exchanges[0].messages
    reset = set(_IMPOSED) & set(re.findall(r"\w+", template))
    if source.text_of(question, enable_thinking=True) == source.text_of(question):
        reset.discard(
            "enable_thinking"
        )  # the server's default is ours, and a request may change it
    lines = [f"{{% set {name} = not_given %}}\n" for name in sorted(reset)]
    return "".join(
        [*lines, "{% if tools is not defined %}{% set tools = none %}{% endif %}\n", template]
    )


def _metadata(source: ExportSource) -> dict[str, str]:
    """With the decoding of the generation tests, for the programs that read it from a file."""
    sampling = {"temp": source.temperature, "top_p": 1, "min_p": 0}
    metadata = {f"general.sampling.{key}": f"float:{value}" for key, value in sampling.items()}
    return metadata | {"general.sampling.top_k": "int:0"} | _tokenizer_metadata(source)


def _tokenizer_metadata(source: ExportSource) -> dict[str, str]:
    """What the converter guesses from a model's likeness to others, and training knows."""
    metadata = {"tokenizer.ggml.add_bos_token": f"bool:{json.dumps(source.opening is not None)}"}
    if source.opening is not None:
        metadata["tokenizer.ggml.bos_token_id"] = f"int:{source.opening}"
    # llama.cpp opens every stretch of text with a space, or none. A chat's follow special tokens.
    before = source.tokenizer.eos_token if source.kind == "chat" else ""
    is_spaced = "▁" in "".join(source.tokenizer.tokenize(f"{before}a")).removeprefix(before)
    metadata["tokenizer.ggml.add_space_prefix"] = f"bool:{json.dumps(is_spaced)}"
    splitter = json.loads(source.tokenizer.backend_tokenizer.to_str())["pre_tokenizer"] or {}
    if splitter.get("type") == "ByteLevel" and splitter["use_regex"]:
        # transformers 5 splits SmolLM2's text this way, though its makers split digits off first.
        metadata["tokenizer.ggml.pre"] = "str:gpt-2"
    return metadata
