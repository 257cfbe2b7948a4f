"""Tries a chat template in a real engine before training, on a model that says one scripted answer.

The model is a GGUF file of a few kilobytes. Its vocabulary is the bytes, the real model's first and
last token, and one token that holds the whole answer.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..data.shapes.turns import Message
from ..data.sources.records import RowError
from ..data.templates.probes import ANSWER, ASK, LAST, REPLY, TOOLS, USER
from ..data.templates.writer import Writer
from ..errors import UserError
from .exchanges import Exchange, answers_with, text_fault
from .exporter import ChatServer, ExportSource
from .loopback import RequestError

CONTEXT = 8192  # bytes, of a template's own text around one question and one tool
_WIDTH = 32
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": LAST}}}

Serving = Callable[[Path], AbstractContextManager[ChatServer]]


def template_faults(source: ExportSource, template: str, serving: Serving) -> Iterator[str]:
    """Where the engine that `serving` starts would build or parse chats unlike training."""
    writer = Writer(source.tokenizer)
    with TemporaryDirectory() as folder:
        for number, answer in enumerate(_answers(source)):
            tools = TOOLS if "tool_calls" in answer else None
            try:
                prompt, target = writer.last_turn([USER, answer], tools)
            except (RowError, UserError):  # a run on prompts alone never has it write an answer
                prompt, target = "", ANSWER
            stops = filter(target.endswith, [*writer.tokens, source.tokenizer.eos_token])
            script = target.removesuffix(max(stops, key=len, default="")).lstrip()
            # Reasoning that needs a template option is not what a server writes by default.
            if number and not prompt.endswith(source.text_of([USER], tools)):
                continue
            write_scripted_model(file := Path(folder, f"{number}.gguf"), source, template, script)
            with serving(file) as server:
                try:
                    if not number:
                        yield from prompt_faults(source, server)
                    yield from _parsing_faults(server, Exchange(ASK, tools, [], answer), script)
                except RequestError as error:
                    yield str(error)


def prompt_faults(source: ExportSource, server: ChatServer) -> Iterator[str]:
    for exchange in source.exchanges:
        trained = source.text_of(exchange.messages, exchange.tools)
        if fault := text_fault(exchange, server.prompt_text(exchange), trained):
            yield fault
            return


def _answers(source: ExportSource) -> Iterator[Message]:
    yield REPLY
    if answers_with("tool_calls", source.exchanges):
        yield {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    if answers_with("reasoning_content", source.exchanges):
        yield REPLY | {"reasoning_content": LAST}


def _parsing_faults(server: ChatServer, exchange: Exchange, script: str) -> Iterator[str]:
    answer, (response, _) = exchange.answer or {}, server.reply(exchange, 4, 0)
    if "tool_calls" in answer:
        if [call.function for call in response.tool_calls] != [_CALL["function"]]:
            yield f"it finds no tool call in {script!r}"
    elif "reasoning_content" in answer and LAST in script:
        if (response.reasoning, response.text) != (LAST, ANSWER):
            yield f"it does not tell the reasoning from the answer in {script!r}"
    elif ANSWER not in response.text:
        yield f"it finds no answer in {script!r}"


def write_scripted_model(file: Path, source: ExportSource, template: str, script: str) -> None:
    """A Llama whose one layer adds nothing: any token leads to `script`, and that to the stop."""
    from gguf import GGUFWriter, TokenType

    bos, eos = source.tokenizer.bos_token or "<s>", source.tokenizer.eos_token
    kinds = {"<unk>": TokenType.UNKNOWN, bos: TokenType.CONTROL, eos: TokenType.CONTROL}
    kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)} | {script: TokenType.NORMAL}
    tokens = list(kinds)
    embeddings_VD, head_VD = np.zeros((2, len(tokens), _WIDTH), np.float32)
    embeddings_VD[:-1, 0] = embeddings_VD[-1, 1] = 1
    head_VD[-1, 0] = head_VD[tokens.index(eos), 1] = 100

    writer = GGUFWriter(file, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(list(kinds.values()))
    writer.add_bos_token_id(tokens.index(bos))
    writer.add_eos_token_id(tokens.index(eos))
    writer.add_add_bos_token(source.opening is not None)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(template)
    writer.add_tensor("token_embd.weight", embeddings_VD)
    writer.add_tensor("output.weight", head_VD)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((_WIDTH, _WIDTH), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
