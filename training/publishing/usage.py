"""The model card's snippets, which load and run what was published."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ..exporting.llama_cpp import sampling_options
from ..exporting.results import MODELFILE
from ..models.vllm import vllm_refusal
from ..reporting.results import Results

_ADAPTER_CONFIG = "adapter_config.json"
_CAUSAL = "AutoModelForCausalLM"


class Snippet(NamedTuple):
    introduction: str
    language: str
    code: str


def snippets(run: Results, repo: str, files: Mapping[str, Path | bytes]) -> Iterator[Snippet]:
    if _ADAPTER_CONFIG not in files:
        yield _whole_model(run, repo)
    for name in files.keys() & {_ADAPTER_CONFIG, f"adapter/{_ADAPTER_CONFIG}"}:
        file = files[name]
        config = json.loads(file if isinstance(file, bytes) else file.read_bytes())
        yield _adapter(run, repo, config, is_alone=name == _ADAPTER_CONFIG)
    if run.exports.gguf:
        file, name = run.exports.gguf[0].name, repo.rpartition("/")[2].lower()
        options = f"--hf-repo {repo} --hf-file {file} {sampling_options(run.exports.temperature)}"
        yield Snippet("With llama.cpp:", "sh", f"llama-server {options}\n")
        if MODELFILE in files:
            commands = (
                f"hf download {repo} {file} {MODELFILE} --local-dir {name}\n"
                f"ollama create {name} --file {name}/{MODELFILE}\n"
                f"ollama run {name}\n"
            )
            yield Snippet("With Ollama:", "sh", commands)


def _whole_model(run: Results, repo: str) -> Snippet:
    if (loader := run.exports.loader) == _CAUSAL:
        code = (
            "from transformers import pipeline\n\n"
            f'generate = pipeline("text-generation", model="{repo}")\n'
            f"print(generate({_prompt(run)}))\n"
        )
    else:
        code = (
            f"from transformers import {loader}, AutoTokenizer\n\n"
            f'tokenizer = AutoTokenizer.from_pretrained("{repo}")\n'
            f'model = {loader}.from_pretrained("{repo}")\n{_generation(run)}'
        )
    return Snippet("With transformers:", "python", code)


def _adapter(run: Results, repo: str, config: Mapping[str, object], is_alone: bool) -> Snippet:
    loader, revision = run.exports.loader, run.hub_base and config.get("revision")
    base = json.dumps(run.hub_base or "path/to/base")
    base += f", revision={json.dumps(revision)}" if revision else ""
    imported = f"{loader}, AutoTokenizer, GenerationConfig"
    if run.settings.model.quantized:  # the base that it was trained and tested on
        imported += ", BitsAndBytesConfig"
        base += (
            ", quantization_config=BitsAndBytesConfig(\n"
            '    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"\n)'
        )
    source = f'"{repo}"' if is_alone else f'"{repo}", subfolder="adapter"'
    resizing = (
        "if len(tokenizer) > base.get_input_embeddings().num_embeddings:\n"
        "    base.resize_token_embeddings(len(tokenizer))\n"
    )
    code = (
        "from peft import PeftModel\n"
        f"from transformers import {imported}\n\n"
        f'tokenizer = AutoTokenizer.from_pretrained("{repo}")\n'
        f"base = {loader}.from_pretrained({base})\n"
        f'base.generation_config = GenerationConfig.from_pretrained("{repo}")\n'
        f"{resizing if config.get('trainable_token_indices') else ''}"
        f"model = PeftModel.from_pretrained(base, {source})\n{_generation(run)}"
    )
    sentences = (
        None if run.hub_base else "The base model is not on the Hub.",
        vllm_refusal(config),
        "With peft, the LoRA adapter on top of its base model:",
    )
    return Snippet(" ".join(filter(None, sentences)), "python", code)


def _generation(run: Results) -> str:
    encode = f"tokenizer({_prompt(run)}, "
    if run.data.kind == "chat":
        encode = f"tokenizer.apply_chat_template(\n    {_prompt(run)}, add_generation_prompt=True, "
    return (
        f'inputs = {encode}return_tensors="pt")\n'
        "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=128)[0]))\n"
    )


def _prompt(run: Results) -> str:
    return '[{"role": "user", "content": "Hello"}]' if run.data.kind == "chat" else '"The"'
