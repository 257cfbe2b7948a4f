"""An Axolotl file. Defaults and meanings are those of its source in July 2026."""

import re

from . import shared, sources
from .options import RecipeOptions
from .sources import SourceSettings

_OBJECTIVES = ("sft", "dpo", "ipo", "simpo", "orpo", "kto", "grpo", "gdpo")
_COLUMNS = {
    "field_messages": "messages",
    "field_tools": "tools",
    "field_system": "system",
    "field_instruction": "prompt",
    "field_prompt": "prompt",
    "field_input": "context",
    "field_output": "completion",
    "field_completion": "completion",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "field_label": "label",
}
_KERNEL_PLUGINS = r"axolotl\.integrations\.(liger|cut_cross_entropy|kernels)\..*"


def convert(file: RecipeOptions, gpus: int | None) -> None:
    _model(file)
    group = _objective(file)
    _data(file)
    micro = file.count("micro_batch_size")
    sizes = {"micro_batch_size": micro}
    if "batch_size" in file and "gradient_accumulation_steps" not in file:
        sizes["batch_size"] = max(1, file.count("batch_size") // micro)
    else:
        sizes["gradient_accumulation_steps"] = file.count("gradient_accumulation_steps")
        file.skip("gradient_accumulation_steps overrules it", "batch_size")
    is_sft = file.draft.settings["train.objective"] == "sft"
    packed = is_sft and file.get("sample_packing", bool, False)
    shared.batch(file, sizes, gpus, packed=packed, group=group)
    if packed:
        file.used("train.batch_tokens", "sample_packing")
    shared.length(file, "num_epochs", 1.0)
    if not is_sft:  # for SFT, Axolotl counts the steps itself, over all epochs together
        file.set("train.short_last_batch", True)
    file.set("train.lr", file.require("learning_rate", float), "learning_rate")
    shared.schedule(file, "lr_scheduler", "cosine", _warmup(file))
    share = file.get("cosine_min_lr_ratio", float)
    if share and file.get("lr_scheduler", str, "cosine") == "cosine":
        file.set("train.final_lr", share * file.draft.settings["train.lr"], "cosine_min_lr_ratio")
    shared.optimizer(file, "optimizer")
    shared.run(file)
    shared.push(file)
    if (project := file.get("wandb_project", str)) and file.get("use_wandb", bool, True):
        mode = file.get("wandb_mode", str, "online")
        mode = {"disabled": "off", "offline": "offline"}.get(mode, "online")
        file.set("tracking.wandb", mode, "wandb_project", "wandb_mode", "use_wandb")
        name = re.sub(r"[^A-Za-z0-9_-]", "-", project).lstrip("_-")
        file.set("tracking.project", name or "fournee", "wandb_project")
    if all(re.fullmatch(_KERNEL_PLUGINS, plugin) for plugin in file.items("plugins", str)):
        file.skip("kernels are chosen for the device", "plugins")


def _model(file: RecipeOptions) -> None:
    file.set("model.name", file.require("base_model", str), "base_model")
    file.carry("revision_of_model", "model.revision", str)
    if file.get("reinit_weights", bool):
        file.set("model.weights", "random", "reinit_weights")
    if file.holds("tokens", list):
        file.set("tokenizer.special_tokens", file.items("tokens", str), "tokens")
    special = file.group("special_tokens")
    special.lose("the model's own is used", *(key for key in special.nodes if key != "pad_token"))
    adapter = file.get("adapter", str)
    if adapter not in ("lora", "qlora"):
        file.lose("every weight is trained", "adapter")
        unused = (key for key in file.nodes if key.startswith("lora_") and key != "lora_model_dir")
        file.skip("no LoRA adapter is set", *unused)
        return
    file.used("model.lora", "adapter")
    file.carry("lora_r", "model.lora.rank", int, 8)
    file.carry("lora_alpha", "model.lora.alpha", float, 8.0)
    file.carry("lora_dropout", "model.lora.dropout", float, 0.0)
    file.carry("peft_use_dora", "model.lora.dora", bool)
    file.carry("peft_use_rslora", "model.lora.rslora", bool)
    if adapter == "qlora" or file.get("load_in_4bit", bool):
        file.set("model.lora.quantize", True, "adapter", "load_in_4bit")
    shared.lora_targets(file, all_linear=file.get("lora_target_linear", bool, False))
    file.used("model.lora.targets", "lora_target_linear")


def _objective(file: RecipeOptions) -> int:
    """Returns the number of answers that are sampled for a row."""
    for key in ("reward_model", "process_reward_model", "diffusion"):
        if file.holds(key, dict) or file.get(key, bool):
            raise file.error(key, "asks for a kind of model that Fournée does not train.")
    name = file.get("rl", str, "sft")
    if name not in _OBJECTIVES:
        raise file.error("rl", f"is not one that Fournée has: {', '.join(_OBJECTIVES[1:-1])}.")
    file.set("train.objective", "grpo" if name == "gdpo" else name, "rl")
    if name == "sft":
        return 1
    trl = file.group("trl")
    if name in ("grpo", "gdpo"):
        if name == "gdpo":
            file.lose("grpo takes its place, which sums the rewards before it normalises", "rl")
        file.carry("rl_beta", "train.grpo.kl_weight", float)
        return shared.grpo(trl)
    betas = (trl, "beta"), (file, "rl_beta"), (file, "dpo_beta"), (file, "orpo_alpha")
    options, key = next((beta for beta in betas if beta[1] in beta[0]), betas[0])
    options.carry(key, "train.beta", float, 0.1)
    if name == "dpo":
        shared.dpo_loss(file, "dpo_loss_type", "dpo_loss_weights", "dpo_label_smoothing")
    elif name == "kto":
        shared.kto_weights(file, "kto_desirable_weight", "kto_undesirable_weight")
    elif name == "simpo":
        shared.simpo(file)
    return 1


def _warmup(file: RecipeOptions) -> float:
    if (warmup := file.get("warmup_steps", float)) is None:
        warmup = shared.warmup_share(file, 0.03)
        most = None if "warmup_ratio" in file else 100
        if steps := file.draft.settings.get("train.steps"):
            warmup = min(int(warmup * steps), most or steps)
        elif warmup:
            cap = f" It also stops at {most} steps there." if most else ""
            file.draft.note(f"Axolotl rounds the warm-up down, so it can be a step shorter.{cap}")
    return 2 if warmup == 1 else warmup  # as Axolotl does


def _data(file: RecipeOptions) -> None:
    key = "pretraining_dataset" if "pretraining_dataset" in file else "datasets"
    if key == "pretraining_dataset" and file.holds(key, str):
        train = sources.loaded(file, key, "", "")
    else:
        train = [source for entry in file.groups(key) for source in _dataset(entry)]
    if not train:
        raise file.error("datasets", "is missing. Add it to the file.")
    held_out = [source for entry in file.groups("test_datasets") for source in _dataset(entry)]
    sources.set_data(file, train, held_out, "val_set_size")
    if file.get("dataset_exact_deduplication", bool):
        file.set("data.deduplicate", True, "dataset_exact_deduplication")
    file.carry("sequence_len", "data.max_length", int, 512)
    excess = file.get("excess_length_strategy", str, "drop")
    file.set("data.too_long", "stop" if excess == "raise" else excess, "excess_length_strategy")
    if file.get("train_on_inputs", bool) and file.draft.settings["train.objective"] == "sft":
        file.set("data.loss_on", "all", "train_on_inputs")
    file.carry("default_system_message", "data.system_prompt", str)
    _template(file)
    shared.template_options(file)


def _template(options: RecipeOptions) -> None:
    template = options.get("chat_template", str, "tokenizer_default")
    if template == "chatml":
        options.set("data.template", "chatml", "chat_template")
    elif template.startswith("tokenizer_default"):
        options.skip("the model's own template is the default", "chat_template")
    else:
        options.lose(shared.OWN_TEMPLATE, "chat_template")
    options.lose(shared.OWN_TEMPLATE, "chat_template_jinja")


def _dataset(entry: RecipeOptions) -> list[SourceSettings]:
    fields = entry.group("type") if entry.holds("type", dict) else entry
    columns = {part: fields.get(key, str) for key, part in _COLUMNS.items() if key in fields}
    fields.used("data.columns", *_COLUMNS)
    if fields is not entry:
        fields.carry("system_prompt", "data.system_prompt", str)
        fields.lose(shared.OWN_TEMPLATE, *(key for key in fields.nodes if key.endswith("format")))
    elif (kind := entry.get("type", str, "chat_template")) in ("completion", "pretrain"):
        columns = {"text": entry.get("field", str) or entry.get("text_column", str, "text")}
        entry.used("data.columns", "type", "field", "text_column")
        entry.draft.note(sources.PLAIN_TEXT)
    elif "chat_template" in kind:
        entry.skip("the shape of a chat is recognised", "type")
    elif kind.startswith("alpaca"):
        entry.lose("its columns are read, but into the chat template, not Alpaca's prompt", "type")
    else:
        entry.lose("the columns are recognised by name; check with `fournee preview`", "type")
    sources.turn_keys(entry, "message_field_role", "message_field_content")
    sources.turn_keys(entry.group("message_property_mappings"), "role", "content")
    speakers, roles = entry.group("roles"), {}
    for role in ("system", "user", "assistant", "tool"):
        roles |= {name: role for name in speakers.items(role, str) if name != role}
        speakers.used("data.roles", role)
    if {roles.get(name, name) for name in entry.items("roles_to_train", str)} == {"assistant"}:
        entry.skip("the assistant's turns are learnt by default", "roles_to_train")
    _template(entry)
    return [source | {"columns": columns, "roles": roles} for source in sources.loaded(entry)]
