"""GGUF files, which llama.cpp and Ollama serve. llama.cpp's own tools write them."""

import copy
import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoConfig

from ..data.store import Kind
from ..errors import UserError
from ..models.portable import make_portable
from . import llama_cpp
from .exporter import Server, Source
from .llama_server import llama_server, refuse_unfit_template
from .sentencepiece_file import sentencepiece_file

log = logging.getLogger(__name__)

# llama-server hands these to every template, which overrides the defaults that training used.
_IMPOSED = ("enable_thinking", "date_string", "datetime")
_DEFAULT_ROPE_BASE = 10_000


@dataclass(frozen=True)
class GgufExporter:
    quantizations: Sequence[str]
    engine = llama_cpp.SERVER

    def refuse_unfit(self, source: Source, question: str, ids: list[int]) -> None:
        llama_cpp.require_llama_cpp()
        with _staged(source, source.folder) as staged:
            if source.kind == "chat":
                refuse_unfit_template(staged / "chat_template.jinja")
                question = source.text_of([{"role": "user", "content": question}])
            converted, final = staged / "converted.gguf", staged / "final.gguf"
            llama_cpp.convert(staged, converted, "--vocab-only", "--outtype=f16")
            llama_cpp.quantize(converted, final, "f16", _tokenizer_metadata(source))
            if llama_cpp.tokenize(final, question) != ids:
                raise UserError(
                    "llama.cpp would turn this model's prompts into other ids than training does, "
                    f"so {llama_cpp.DO_WITHOUT}"
                )

    def write(self, source: Source, folder: Path) -> dict[str, Path]:
        llama_cpp.require_llama_cpp()
        files = {name: folder / f"model-{name}.gguf" for name in self.quantizations}
        with _staged(source, folder) as staged:
            log.info("Converting the model to GGUF")
            whole = staged / "whole.gguf"
            llama_cpp.convert(staged, whole, "--outtype=auto")  # bf16 weights stay exact
            for name, file in files.items():
                llama_cpp.quantize(whole, file, name, _tokenizer_metadata(source))
        return files

    def faults(self, file: Path, source: Source) -> Iterator[str]:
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

    def serving(self, file: Path, kind: Kind, context: int) -> AbstractContextManager[Server]:
        return llama_server(file, kind, context)


@contextmanager
def _staged(source: Source, within: Path) -> Iterator[Path]:
    """The model as the converter is to see it. The weights are linked, not copied."""
    with TemporaryDirectory(prefix=".staged-", dir=within) as scratch:
        staged = Path(scratch, "model")  # the converter writes this name into the file
        staged.mkdir()
        for pattern in ("config.json", "generation_config.json", "model*.safetensors*"):
            for file in source.folder.glob(pattern):
                (staged / file.name).symlink_to(file.resolve())
        tokenizer = copy.deepcopy(source.tokenizer)
        if tokenizer.chat_template:
            tokenizer.chat_template = _keeping_its_defaults(tokenizer.get_chat_template())
        tokenizer.save_pretrained(staged)
        make_portable(staged)
        if pieces := sentencepiece_file(tokenizer):
            (staged / "tokenizer.model").write_bytes(pieces)
            added = tokenizer.added_tokens_decoder.items()
            plain = {token.content: number for number, token in added if not token.special}
            (staged / "added_tokens.json").write_text(json.dumps(plain))
        yield staged


def _keeping_its_defaults(template: str) -> str:
    """Makes llama-server's variables those of transformers."""
    read = set(re.findall(r"\w+", template))
    lines = [f"{{% set {name} = not_given %}}\n" for name in _IMPOSED if name in read]
    if "tools" in read:
        lines.append("{% if tools is not defined %}{% set tools = none %}{% endif %}\n")
    return "".join(lines) + template


def _tokenizer_metadata(source: Source) -> dict[str, str]:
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
