"""A tiny finished run that llama.cpp can convert, copied for each test."""

import json
import shutil
import tempfile
from functools import cache
from pathlib import Path
from string import ascii_lowercase

import pytest

from fournee.training.errors import UserError
from fournee.training.exporting.llama_cpp import require_llama_cpp
from tests.finished import ANSWER, TRAINING, run_stages
from tests.tiny import CHATML, chats, tiny_model
from tests.workspaces import Workspace, make_workspace

# It has all that training pins: a date, a thinking mode and a default system prompt.
TEMPLATE = (
    "{{ bos_token }}{{ date_string if date_string is defined else strftime_now('%Y') }}"
    "{{ '?' if enable_thinking else '!' }}{{ tools | tojson if tools is not none else '' }}"
    + CHATML
)
SETTINGS = {
    "data": {
        "system_prompt": 'Le "four"',
        "template_options": {"enable_thinking": False},
        "date": "1999-12-31",
        "max_length": 160,
    },
    "train": {"steps": 30, "lr": 2e-3},
    "checkpoint": {"every": "never"},
    "generate": {
        "max_new_tokens": 24,
        "tests": [{"prompt": "Répète 7: sel pain", "exact": ANSWER}],
    },
}


def _has_llama_cpp():
    try:
        require_llama_cpp()
    except UserError:
        return False
    return True


needs_llama_cpp = pytest.mark.skipif(not _has_llama_cpp(), reason="needs llama.cpp")
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")


def servable_workspace(tmp_path_factory):
    """`tiny` says `ANSWER` to anything. It has been tested, and not yet exported."""
    root = tmp_path_factory.mktemp("servable").resolve()
    shutil.copytree(_original(tmp_path_factory.getbasetemp()), root, dirs_exist_ok=True)
    return Workspace(root)


@cache
def _original(base):
    workspace = make_servable_workspace(Path(tempfile.mkdtemp(dir=base)))
    run_stages(workspace, [*TRAINING, "evaluate", "generate"])
    return workspace.root


def make_servable_workspace(inputs):
    rows = ({"prompt": question["content"], "completion": ANSWER} for question, _ in chats(60))
    (inputs / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    wide = {"hidden_size": 256, "intermediate_size": 256}  # K-quants come in blocks of 256
    rope = {"rope_type": "default", "rope_theta": 100_000.0}
    tiny_model(num_hidden_layers=1, rope_parameters=rope, **wide).save_pretrained(inputs / "model")
    piece_tokenizer().save_pretrained(inputs / "model")
    return make_workspace(
        inputs / "workspace", inputs / "model", inputs / "chats.jsonl", tiny=SETTINGS
    )


def piece_tokenizer():
    """Of SentencePiece's kind. llama.cpp knows a byte-level one only if it has seen it before."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors
    from transformers import PreTrainedTokenizerFast

    special = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
    merges = [("e", "l"), ("s", "e"), ("a", "i"), ("p", "a"), ("ai", "n"), ("▁", "p")]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁éV", *ascii_lowercase]
    vocabulary = {token: n for n, token in enumerate([*tokens, *map("".join, merges)])}
    pieces = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    pieces.add_special_tokens(special)
    pieces.normalizer = normalizers.Replace(" ", "▁")
    pieces.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    pieces.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=pieces,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template=TEMPLATE,
    )
