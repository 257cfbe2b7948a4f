"""A LLaMA-Factory file and its dataset_info.json, as its source read them in August 2026."""

import os
from pathlib import Path

from . import shared, sources
from .options import Draft, RecipeOptions
from .sources import SourceSettings

_CATALOGUE = "dataset_info.json"
_LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
_PAIRS = {"chosen": "chosen", "rejected": "rejected", "kto_tag": "label"}
_ALPACA = {"prompt": "prompt", "query": "context", "response": "completion"}


def convert(file: RecipeOptions, gpus: int | None, path: Path) -> None:
    if "model" in file and "model_name_or_path" not in file:
        raise file.error("model", "marks LLaMA-Factory's v1 format. Only its classic one is read.")
    if "dataset" not in file:
        raise file.error("dataset", "is missing. Name a file that trains, not one that exports.")
    stage = file.get("stage", str, "sft")
    _model(file)
    _objective(file, stage)
    _data(file, stage, path)
    packed = stage == "sft" and any(file.get(key, bool) for key in ("packing", "neat_packing"))
    shared.batch(file, shared.device_batch(file), gpus, packed=packed)
    if packed or (stage == "pt" and file.get("packing", bool, True)):
        file.used("the batch", "packing", "neat_packing")
    elif stage == "pt":
        file.lose("plain text is always packed", "packing")
    shared.training_arguments(file, 5e-5)
    shared.run(file)


def _model(file: RecipeOptions) -> None:
    file.set("model.name", file.require("model_name_or_path", str), "model_name_or_path")
    file.carry("model_revision", "model.revision", str)
    if file.get("train_from_scratch", bool):
        file.set("model.weights", "random", "train_from_scratch")
    if tokens := file.items("add_special_tokens", str, commas=True):
        file.set("tokenizer.special_tokens", tokens, "add_special_tokens", "resize_vocab")
    kind = file.get("finetuning_type", str, "lora")
    file.used("model.lora" if kind == "lora" else "model, with no adapter", "finetuning_type")
    if kind not in ("lora", "full"):
        file.lose("every weight is trained; model.lora trains fewer", "finetuning_type")
    if kind != "lora":
        file.skip("no LoRA adapter is set", *(key for key in file.nodes if key.startswith("lora_")))
        return
    file.carry("lora_rank", "model.lora.rank", int, 8)
    file.carry("lora_alpha", "model.lora.alpha", float, 2.0 * file.count("lora_rank", 8))
    file.carry("lora_dropout", "model.lora.dropout", float, 0.0)
    file.carry("use_dora", "model.lora.dora", bool)
    file.carry("use_rslora", "model.lora.rslora", bool)
    if (targets := file.items("lora_target", str, commas=True)) in ([], ["all"]):
        file.used("model.lora.targets, which is every linear layer by default", "lora_target")
    else:
        file.set("model.lora.targets", targets, "lora_target")
    if file.get("quantization_bit", int) == 4:
        file.set("model.lora.quantize", True, "quantization_bit")


def _objective(file: RecipeOptions, stage: str) -> None:
    if stage not in ("sft", "pt", "dpo", "kto"):
        raise file.error("stage", "is not one that Fournée has: sft, pt, dpo or kto.")
    if stage in ("sft", "pt"):
        file.set("train.objective", "sft", "stage")
        return
    file.set("train.objective", stage, "stage")
    file.carry("pref_beta", "train.beta", float, 0.1)
    file.carry("pref_ftx", "train.sft_weight", float)
    if stage == "kto":
        shared.kto_weights(file, "kto_chosen_weight", "kto_rejected_weight")
        return
    loss = file.get("pref_loss", str, "sigmoid")
    file.set("train.objective", _LOSSES.get(loss, "dpo"), "pref_loss")
    if loss not in _LOSSES:
        file.lose("the sigmoid loss takes its place", "pref_loss")
    elif loss == "sigmoid":
        file.carry("dpo_label_smoothing", "train.label_smoothing", float)
    elif loss == "simpo":
        file.carry("simpo_gamma", "train.gamma", float, 0.5)
    elif loss == "orpo":  # its loss has an SFT term already
        file.set("train.sft_weight", 1 + file.get("pref_ftx", float, 0.0), "pref_ftx")


def _data(file: RecipeOptions, stage: str, path: Path) -> None:
    folder = file.get("dataset_dir", str, "data")
    # LLaMA-Factory runs in its checkout, which is above the file.
    places = (Path(above, folder, _CATALOGUE) for above in (Path(), *path.absolute().parents))
    catalogue = next((place for place in places if place.is_file()), None)
    train, held_out = (
        _datasets(file, key, stage, catalogue) for key in ("dataset", "eval_dataset")
    )
    if not train:
        raise file.error("dataset", "is empty. Name one.")
    file.used("data", "dataset_dir")
    if rows := file.get("max_samples", int):
        for source in (*train, *held_out):
            source["limit"] = {"rows": min(rows, (source.get("limit") or {"rows": rows})["rows"])}
        file.used("data.limit.rows", "max_samples")
    shares = file.items("interleave_probs", float, commas=True)
    if len(shares) == len(train) and file.get("mix_strategy", str, "concat") != "concat":
        train = [source | {"weight": share} for source, share in zip(train, shares, strict=True)]
        file.used("data.mix", "interleave_probs", "mix_strategy")
        if file.get("mix_strategy", str) != "interleave_over":
            file.lose("a source that runs out is repeated, as in interleave_over", "mix_strategy")
    sources.set_data(file, train, held_out, "val_size")
    file.carry("cutoff_len", "data.max_length", int, 2048)
    file.set("data.too_long", "truncate")
    if stage == "pt":
        file.draft.note(sources.PLAIN_TEXT)
        file.skip("plain text has no template", "template")
        return
    file.draft.note("A row that is too long loses its end. There, its prompt was shortened too.")
    if stage == "sft" and file.get("train_on_prompt", bool):
        file.set("data.loss_on", "all", "train_on_prompt")
    file.carry("default_system", "data.system_prompt", str)
    file.carry("enable_thinking", "data.template_options.enable_thinking", bool)
    if file.get("template", str) == "chatml":
        file.set("data.template", "chatml", "template")
    else:
        file.lose(shared.OWN_TEMPLATE, "template")


def _datasets(
    file: RecipeOptions, key: str, stage: str, catalogue: Path | None
) -> list[SourceSettings]:
    names = file.items(key, str, commas=True)
    file.used("data", key)
    if catalogue is None or not names:
        if file.get("dataset_dir", str) != "ONLINE":
            file.lose(f"no {_CATALOGUE} is in dataset_dir; put each file's path in `source`", key)
        return [{"source": name} for name in names]
    known = RecipeOptions.read(catalogue, Draft())
    found = []
    for name in names:
        if name not in known:
            raise file.error(key, f"names {name}, which is not in {catalogue}. Add it there.")
        entry = file.include(f"{_CATALOGUE}:{name}", known.nodes[name])
        found.append(_location(entry, catalogue.parent) | _reading(entry, stage))
    return found


def _location(entry: RecipeOptions, folder: Path) -> SourceSettings:
    source = sources.split_of(entry, "split")
    if rows := entry.get("num_samples", int):
        source["limit"] = {"rows": rows}
        entry.lose("the first rows are taken, not a random draw, and none twice", "num_samples")
    if "hf_hub_url" in entry:
        entry.used("data", "hf_hub_url", "subset")
        entry.skip("the copy on Hugging Face is read", "ms_hub_url", "om_hub_url")
        return {"source": entry.get("hf_hub_url", str), "subset": entry.get("subset", str)} | source
    key = "cloud_file_name" if "cloud_file_name" in entry else "file_name"
    if key not in entry:
        raise entry.error(
            key, "is missing, as is hf_hub_url. Download the data, and name its file."
        )
    name = entry.require(key, str)
    entry.used("data", key)
    return {"source": os.path.relpath(folder / name) if key == "file_name" else name} | source


def _reading(entry: RecipeOptions, stage: str) -> SourceSettings:
    named, tags = entry.group("columns"), entry.group("tags")
    entry.skip("the shape is recognised", "formatting", "ranking")
    if stage == "pt":
        named.used("data.columns", "prompt")
        return {"columns": {"text": named.get("prompt", str, "instruction")}}
    is_alpaca = entry.get("formatting", str, "alpaca") == "alpaca"
    parts = _ALPACA if is_alpaca else {"messages": "messages"}
    parts = parts | _PAIRS | {"system": "system", "tools": "tools", "images": "image"}
    named.used("data.columns", *parts)
    if named.get("history", str) == "history":
        named.skip("the shape is recognised", "history")
    sources.turn_keys(tags, "role_tag", "content_tag")
    roles = {}
    for tag, role, usual in (
        ("user_tag", "user", "human"),
        ("assistant_tag", "assistant", "gpt"),
        ("system_tag", "system", "system"),
        ("observation_tag", "tool", "observation"),
    ):
        if (name := tags.get(tag, str, role)) not in (role, usual):
            roles[name] = role
        tags.used("data.roles", tag)
    if tags.get("function_tag", str) == "function_call":
        tags.skip("the shape is recognised", "function_tag")
    return {"columns": {part: named.get(key, str) for key, part in parts.items()}, "roles": roles}
