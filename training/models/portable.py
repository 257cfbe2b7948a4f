"""An export's JSON files in the spellings of transformers 4 as well as 5.

Servers lag behind: transformers 4 and Ollama's importer pass over the keys that they do not know,
and take defaults in their place without a word.
"""

import json
from pathlib import Path
from typing import Any

from ..disk.files import write_atomically

_NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def make_portable(folder: Path) -> None:
    for name, content in respelled(folder).items():
        write_atomically(folder / name, content)


def respelled(folder: Path) -> dict[str, bytes]:
    """The new content of each file of `folder` that lacks a spelling."""
    changed = {}
    for name, respell in (
        ("config.json", _config),
        ("tokenizer_config.json", lambda written: _tokenizer_config(written, folder)),
    ):
        if (folder / name).exists():
            written = json.loads((folder / name).read_bytes())
            if (portable := respell(written)) != written:
                changed[name] = json_text(portable).encode()
    return changed


def json_text(config: dict[str, Any]) -> str:
    """As transformers writes its files."""
    return json.dumps(config, indent=2, sort_keys=True, ensure_ascii=False) + "\n"


def _config(written: dict[str, Any]) -> dict[str, Any]:
    config = dict(written)
    if "text_config" in config:
        config["text_config"] = _config(config["text_config"])
    if config.get("dtype"):
        config["torch_dtype"] = config["dtype"]
    if config.get("rope_parameters"):
        config |= _rope(config["rope_parameters"], config.get("model_type", ""))
    return config


def _rope(parameters: dict[str, Any], family: str) -> dict[str, Any]:
    by_layer = family.startswith(("gemma3", "olmo3"))
    scaling = dict(parameters["full_attention"] if by_layer else parameters)
    if "rope_theta" not in scaling:
        return {}  # nested in a way that only families newer than transformers 4 have
    old = {key: scaling.pop(key) for key in _NEOX_NAMES if key in scaling}
    if family.startswith("gpt_neox"):
        old |= {_NEOX_NAMES[key]: value for key, value in old.items()}
    if family.startswith("gemma3"):
        old["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
    kind = scaling.get("rope_type", "default")
    if kind == "longrope" and family == "phi3":  # which refuses any further key
        factors = {key: scaling[key] for key in ("short_factor", "long_factor")}
        old["rope_scaling"] = {"type": kind, **factors}
    elif kind != "default":
        old["rope_scaling"] = scaling
    return old


def _tokenizer_config(written: dict[str, Any], folder: Path) -> dict[str, Any]:
    if not (folder / "tokenizer.json").exists():
        return written
    # This class takes tokenizer.json as it is. A family's own may rebuild it, each version anew.
    config = written | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "add_bos_token": _adds_bos(json.loads((folder / "tokenizer.json").read_bytes())),
    }
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 fails on a list
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if (template := folder / "chat_template.jinja").exists():
        config["chat_template"] = template.read_text("utf-8")
    return config


def _adds_bos(tokenizer: dict[str, Any]) -> bool:
    processor = tokenizer.get("post_processor") or {}
    steps = processor.get("processors", [processor])
    return any("SpecialToken" in step["single"][0] for step in steps if step.get("single"))
