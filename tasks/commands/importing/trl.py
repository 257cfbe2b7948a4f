"""A file for `trl sft --config` and its siblings, as TRL 1.20 reads it."""

import re
from pathlib import Path

from . import shared, sources
from .options import RecipeOptions
from .sources import SourceSettings

TRAINERS = ("sft", "dpo", "kto", "orpo", "simpo", "grpo")
_OWN_KEYS = {
    "grpo": ("reward_funcs", "num_generations", "reward_model_name_or_path"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "sft": ("packing", "assistant_only_loss", "completion_only_loss", "dataset_text_field"),
}
_OWN_LOSSES = {"simpo": "simpo", "kto": "kto", "nll": "sft", "dft": "sft", "chunked_nll": "sft"}


def convert(file: RecipeOptions, gpus: int | None, path: Path, trainer: str | None) -> None:
    if teacher := next((key for key in file.nodes if key.startswith("teacher_model")), None):
        raise file.error(
            teacher, "asks for distillation, which is not imported. Set train.teacher."
        )
    _model(file)
    train, held_out = _sources(file)
    columns = sources.local_columns(train[0])
    known = trainer or _trainer(file, path, columns)
    trainer = known or "sft"
    group = _objective(file, trainer)
    if not known:  # were the rows pairs, sft would learn their chosen sides with no warning
        del file.draft.settings["train.objective"]
    if trainer == "sft" and (field := file.get("dataset_text_field", str, "text")) != "text":
        train = [source | {"columns": {"text": field}} for source in train]
    sources.set_data(file, train, held_out, "test_split_size")
    if trainer != "grpo":
        key = "max_seq_length" if "max_seq_length" in file else "max_length"
        if key in file or key not in file.nodes:  # null means no limit
            file.carry(key, "data.max_length", int, 1024)
        file.set("data.too_long", "truncate")
    if trainer == "sft":
        _supervision(file, columns)
    packed = trainer == "sft" and file.get("packing", bool, False)
    shared.batch(file, shared.device_batch(file), gpus, packed=packed, group=group)
    if "train.batch_tokens" in file.draft.settings:
        file.used("train.batch_tokens", "packing", "packing_strategy")
    shared.training_arguments(file, 2e-5 if trainer == "sft" else 1e-6)
    shared.run(file)


def _model(file: RecipeOptions) -> None:
    file.set("model.name", file.require("model_name_or_path", str), "model_name_or_path")
    file.carry("model_revision", "model.revision", str)
    if not file.get("use_peft", bool):
        file.skip("use_peft is off", *(key for key in file.nodes if key.startswith("lora_")))
        return
    file.used("model.lora", "use_peft")
    file.carry("lora_r", "model.lora.rank", int, 16)
    file.carry("lora_alpha", "model.lora.alpha", float, 32.0)
    file.carry("lora_dropout", "model.lora.dropout", float, 0.05)
    file.carry("use_dora", "model.lora.dora", bool)
    file.carry("use_rslora", "model.lora.rslora", bool)
    file.carry("load_in_4bit", "model.lora.quantize", bool)
    shared.lora_targets(file, all_linear=False)


def _sources(file: RecipeOptions) -> tuple[list[SourceSettings], list[SourceSettings]]:
    if train := [source for entry in file.groups("datasets") for source in sources.loaded(entry)]:
        file.skip("datasets overrules it", "dataset_name", "dataset_config")
        return train, []
    train = sources.loaded(file, "dataset_name", "dataset_config", "dataset_train_split")
    if file.get("eval_strategy", str, "no").lower() in ("no", "false"):
        file.skip("there are no validation rows", "dataset_test_split")
        return train, []
    return train, [train[0] | sources.split_of(file, "dataset_test_split", "test")]


def _trainer(file: RecipeOptions, path: Path, columns: set[str]) -> str | None:
    """The command names the trainer, so the file has only signs of it."""
    losses = file.items("loss_type", str)
    signs = [
        *(name for name, keys in _OWN_KEYS.items() if any(key in file for key in keys)),
        *(_OWN_LOSSES.get(loss, "dpo") for loss in losses),
        *(word for word in re.split(r"[\W_]", path.stem.lower()) if word in TRAINERS),
        *["kto"] * ({"completion", "label"} <= columns),
        *["dpo"] * ("beta" in file or "chosen" in columns),
    ]
    trainer = next(iter(signs), "sft" if columns else None)
    file.draft.note(
        f"The file is taken to be for TRL's {trainer or 'sft'} trainer. If not, give --trainer."
    )
    return trainer


def _objective(file: RecipeOptions, trainer: str) -> int:
    """Returns the number of answers that are sampled for a row."""
    file.set("train.objective", trainer)
    if trainer == "grpo":
        return shared.grpo(file)
    if trainer != "sft":
        file.carry("beta", "train.beta", float, 0.1)
    if trainer == "dpo":
        shared.dpo_loss(file, "loss_type", "loss_weights", "label_smoothing")
    elif file.items("loss_type", str) in (["nll"], ["chunked_nll"], [trainer]):
        file.set("train.objective", trainer, "loss_type")
    if trainer == "kto":
        shared.kto_weights(file, "desirable_weight", "undesirable_weight")
    elif trainer == "simpo":
        shared.simpo(file)
        file.carry("label_smoothing", "train.label_smoothing", float)
    return 1


def _supervision(file: RecipeOptions, columns: set[str]) -> None:
    """By default TRL learns the completion of a prompt, but all of a chat."""
    keys = "assistant_only_loss", "completion_only_loss"
    completion_only = file.get("completion_only_loss", bool)
    file.used("data.columns", "dataset_text_field")
    if file.get("assistant_only_loss", bool):
        learns_all = False
    elif completion_only is None and not columns:
        learns_all = False
        file.draft.note(
            "Only answers are learnt, as TRL does with prompt and completion columns. With "
            "`messages` it learns the user's turns too: for that, set data.loss_on: all."
        )
    else:
        has_completion = {"prompt", "completion"} <= columns or not columns
        learns_all = completion_only is False or not has_completion
    file.set("data.loss_on", "all" if learns_all else "assistant", *keys)
    if "dataset_text_field" in file or "text" in columns:
        file.draft.note(sources.PLAIN_TEXT)
    if file.get("chat_template_path", str, "").endswith((".jinja", ".j2")):
        file.carry("chat_template_path", "data.template", str)
