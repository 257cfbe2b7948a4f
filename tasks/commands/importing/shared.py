"""What the tools have in common, as each of them trains with transformers, peft and TRL."""

import re
from pathlib import Path

from ...config.validation import guess
from .options import RecipeOptions

_ADAMW = r"adamw(_(torch(_fused|_xla|_npu_fused)?|hf|apex_fused))?|paged_adamw_32bit|optimi_adamw"
_ADAMW_8BIT = r"(paged_)?adamw_(bnb_|torch_)?8bit"
_SCHEDULES = {
    **{name: name for name in ("cosine", "linear", "polynomial", "constant")},
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
}
_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
OWN_TEMPLATE = "the model's own chat template is used; data.template takes a Jinja file"


def batch(
    file: RecipeOptions,
    sizes: dict[str, int],
    gpus: int | None,
    *,
    packed: bool = False,
    group: int = 1,
) -> None:
    """The global batch. `sizes` are one device's factors by key, and `group` a prompt's answers."""
    sharing = 1  # devices that work on the same rows
    for kind in ("context", "sequence", "tensor", "tensor_model", "pipeline_model"):
        sharing *= file.count(f"{kind}_parallel_size")
    implied = sharing * file.count("dp_shard_size") * file.count("dp_replicate_size")
    devices = gpus or file.count("ray_num_workers", implied)
    if devices % sharing:
        raise file.error("the recipe", f"needs a multiple of {sharing} GPUs. Correct --gpus.")
    rows = replicas = devices // sharing
    for size in sizes.values():
        rows *= size
    product = " x ".join(map(str, (*sizes.values(), replicas)))
    said = f"The global batch is {product} = {rows} (micro-batch x accumulation x replicas)"
    assumed = f", assuming {devices} GPU{'s' * (devices > 1)}. If it ran on more, give --gpus."
    file.draft.note(said + ("." if gpus else assumed))
    if rows % group:
        raise file.error(
            "the batch",
            f"of {rows} answers is not a multiple of num_generations ({group}). Give the number of "
            "GPUs that it ran on with --gpus.",
        )
    if group > 1:
        file.draft.note(
            f"Those are answers, {group} to each prompt, and batch_size counts prompts. TRL drops "
            "the prompts that do not fill a pass's last batch; here none is dropped."
        )
    if packed and (length := file.draft.settings.get("data.max_length")):
        file.set("train.batch_tokens", rows * length, *sizes)
        file.draft.note(
            f"Each of the {rows} is a packed sequence of {length} tokens, so the batch is given in "
            "tokens. The number of steps can differ by the room that packing left empty."
        )
    else:
        file.set("train.batch_size", rows // group, *sizes)


def length(file: RecipeOptions, epochs_key: str, default_epochs: float) -> None:
    if file.get("max_steps", int, -1) > 0:
        file.carry("max_steps", "train.steps", int)
        file.skip("max_steps overrules it", epochs_key)
    else:
        file.carry(epochs_key, "train.passes", float, default_epochs)
        file.used("train.passes", "max_steps")


def optimizer(file: RecipeOptions, key: str) -> None:
    name = file.get(key, str, "adamw")
    file.set("train.optimizer", "adamw-8bit" if re.fullmatch(_ADAMW_8BIT, name) else "adamw", key)
    if not re.fullmatch(f"{_ADAMW}|{_ADAMW_8BIT}", name):
        file.lose("AdamW takes its place, and may need another rate", key)
    betas = [file.get("adam_beta1", float, 0.9), file.get("adam_beta2", float, 0.999)]
    file.set("train.betas", betas, "adam_beta1", "adam_beta2")
    file.carry("adam_epsilon", "train.eps", float)
    file.carry("weight_decay", "train.weight_decay", float, 0.0)
    file.set("train.clip", max(0.0, file.get("max_grad_norm", float, 1.0)), "max_grad_norm")


def schedule(file: RecipeOptions, key: str, default: str, warmup: float) -> None:
    """Needs `train.lr`. `warmup` is in steps, or a share if it is below 1."""
    name, rate = file.get(key, str, default), file.draft.settings["train.lr"]
    file.set("train.schedule", _SCHEDULES.get(name, "cosine"), key)
    if name not in _SCHEDULES:
        file.lose("a cosine takes its place", key)
    if name == "constant":
        file.set("train.warmup", 0, key)
        file.skip("the constant schedule has no warm-up there", "warmup_steps", "warmup_ratio")
    else:
        file.set("train.warmup", warmup, "warmup_steps", "warmup_ratio")
    if file.draft.settings["train.warmup"]:
        file.set("train.warmup_from_zero", True)
    if file.holds("lr_scheduler_kwargs", str):
        file.lose("write it as a mapping, and import again", "lr_scheduler_kwargs")
        return
    arguments = file.group("lr_scheduler_kwargs")
    if name == "polynomial":
        arguments.carry("power", "train.power", float, 1.0)
        arguments.carry("lr_end", "train.final_lr", float, 1e-7)
    elif name == "cosine_with_min_lr":
        arguments.carry("min_lr", "train.final_lr", float)
        if share := arguments.get("min_lr_rate", float):
            arguments.set("train.final_lr", share * rate, "min_lr_rate")


def training_arguments(file: RecipeOptions, default_lr: float) -> None:
    """transformers' TrainingArguments under their own names, apart from the batch."""
    length(file, "num_train_epochs", 3.0)
    file.set("train.short_last_batch", True)
    file.carry("learning_rate", "train.lr", float, default_lr)
    warmup = file.get("warmup_steps", float) or warmup_share(file, 0.0)
    schedule(file, "lr_scheduler_type", "linear", int(warmup) if warmup >= 1 else warmup)
    optimizer(file, "optim")
    reports = set(file.items("report_to", str))
    if "wandb" in reports:
        file.set("tracking.wandb", "online", "report_to")
    elif reports <= {"none", "trackio"}:
        file.skip("each run has its own log and report", "report_to")
    if reports - {"none", "trackio", "wandb"}:
        file.lose("only Trackio and W&B are logged to (see `tracking`)", "report_to")
    if file.get("push_to_hub", bool):
        push(file)
    else:
        file.skip("push_to_hub is off", "hub_model_id", "hub_private_repo")


def device_batch(file: RecipeOptions) -> dict[str, int]:
    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    return {key: file.count(key, default) for key, default in sizes.items()}


def warmup_share(file: RecipeOptions, default: float) -> float:
    if not 0 <= (share := file.get("warmup_ratio", float, default)) < 1:
        raise file.error("warmup_ratio", "should be at least 0 and below 1.")
    return share


def run(file: RecipeOptions) -> None:
    """Precision, seed, logging and validation. Needs the data and the objective."""
    settings = file.draft.settings
    bf16 = file.get("bf16", str, "auto").lower()
    if file.get("fp16", bool) and bf16 not in ("true", "yes", "on", "full"):
        automatic = "bf16" in file and bf16 == "auto"
        file.set("train.precision", "auto" if automatic else "fp16", "fp16", "bf16")
    elif bf16 in ("false", "no", "off"):
        uses_tf32 = file.get("tf32", str, "").lower() == "true"
        file.set("train.precision", "tf32" if uses_tf32 else "fp32", "bf16", "tf32")
    file.skip(
        "train.precision is bf16 on a GPU that has it",
        *(key for key in ("bf16", "bfloat16", "tf32") if key not in file.draft.fates),
    )
    file.carry("seed", "train.seed", int)
    if settings.get("train.objective", "sft") == "sft":
        file.carry("neftune_noise_alpha", "train.neftune", float)
        file.set("train.word_dropout", 0)
    best = file.get("load_best_model_at_end", bool)
    file.set("train.export", "best" if best else "last", "load_best_model_at_end")
    if (every := file.get("logging_steps", float, 0.0)) >= 1:
        file.set("tracking.every", int(every), "logging_steps")

    keys = "eval_strategy", "evaluation_strategy", "eval_steps", "evals_per_epoch"
    strategy = file.get(keys[0], str) or file.get(keys[1], str)
    if not (settings.get("data.validation_size") or settings.get("data.validation_source")):
        file.skip("there are no validation rows", *keys)
    elif times := file.get("evals_per_epoch", float, float(strategy == "epoch")):
        file.set("validation.every", f"{round(1 / times, 4):g} pass", *keys)
    elif steps := file.get("eval_steps", float):
        file.set("validation.every", int(steps) if steps >= 1 else f"{100 * steps:g}%", *keys)
    else:
        file.skip("validation.every is chosen from the run's length", *keys)


def push(file: RecipeOptions) -> None:
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo := file.get("hub_model_id", str, "")):
        file.set("push.repo", repo, "hub_model_id", "push_to_hub")
        if "hub_private_repo" in file:
            file.carry("hub_private_repo", "push.private", bool)
    else:
        file.lose("set push.repo to OWNER/NAME", "hub_model_id", "push_to_hub")


def lora_targets(file: RecipeOptions, *, all_linear: bool) -> None:
    """peft's `target_modules` and `target_parameters`."""
    modules_key, parameters_key = keys = "lora_target_modules", "lora_target_parameters"
    modules, parameters = (file.items(key, str) for key in keys)
    if all_linear or modules == ["all-linear"]:
        file.used("model.lora.targets, which is every linear layer by default", *keys)
        if any(re.search("embed|lm_head", name) for name in modules):
            file.lose("only the linear layers are adapted, unless all are listed", modules_key)
    elif not all(re.fullmatch(r"[\w.]+", name) for name in modules):
        file.lose("every linear layer is adapted; model.lora.targets takes no pattern", *keys)
    elif modules or parameters:
        file.set("model.lora.targets", modules + parameters, modules_key, parameters_key)
    else:
        file.set("model.lora.targets", ["q_proj", "v_proj"])
        file.draft.note(
            "No layers are named, so peft chose them: q_proj and v_proj in Llama, Qwen, Mistral "
            "and Gemma. Remove model.lora.targets to adapt every linear layer."
        )


def dpo_loss(file: RecipeOptions, loss_key: str, weights_key: str, smoothing_key: str) -> None:
    """TRL's list of losses. One of ours, with or without an SFT term, can be expressed."""
    losses = file.items(loss_key, str) or ["sigmoid"]
    weights = file.items(weights_key, float) or [1.0] * len(losses)
    if len(weights) != len(losses):
        raise file.error(weights_key, f"needs one weight for each of {loss_key}.")
    weight_of = dict(zip(losses, weights, strict=True))
    if "sft" in weight_of:
        file.set("train.sft_weight", weight_of.pop("sft"), weights_key, loss_key)
    file.set("train.objective", "ipo" if "ipo" in weight_of else "dpo", loss_key, weights_key)
    if weight_of in ({"sigmoid": 1}, {"ipo": 1}):
        file.skip("TRL's sigmoid and ipo losses ignore it", smoothing_key)
    else:
        file.lose("the plain loss of train.objective takes its place", loss_key, weights_key)


def kto_weights(file: RecipeOptions, good_key: str, bad_key: str) -> None:
    good, bad = file.get(good_key, float) or 1.0, file.get(bad_key, float) or 1.0
    file.set("train.bad_weight", bad / good, good_key, bad_key)
    if good != 1:
        file.draft.note(f"A good answer weighs 1 here, so the loss is that one over {good:g}.")


def simpo(file: RecipeOptions) -> None:
    """As TRL's CPO trainer has it."""
    file.carry("simpo_gamma", "train.gamma", float, 0.5)
    file.carry("cpo_alpha", "train.sft_weight", float, 1.0)


def grpo(file: RecipeOptions) -> int:
    """The keys of TRL's GRPOConfig. Returns the number of answers to a prompt."""
    names = file.items("reward_funcs", str)
    weights = file.items("reward_weights", float) or [1.0] * len(names)
    if len(weights) != len(names):
        raise file.error("reward_weights", "needs one weight for each of reward_funcs.")
    functions = map(_reward, names)
    rewards = {name: weight for name, weight in zip(functions, weights, strict=True) if name}
    if not rewards:
        raise file.error("reward_funcs", "names no function. Add one, as MODULE.FUNCTION.")
    file.set("train.rewards", rewards, "reward_funcs", "reward_weights")
    if len(rewards) < len(names):
        file.lose("only rewards that are named as MODULE.FUNCTION are kept", "reward_funcs")

    file.carry("num_generations", "train.sampling.group_size", int, 8)
    file.carry("max_completion_length", "train.sampling.max_new_tokens", int, 512)
    file.carry("temperature", "train.sampling.temperature", float)
    file.carry("beta", "train.grpo.kl_weight", float)
    loss = file.get("loss_type", str, "dapo")
    file.set("train.grpo.loss", "dr_grpo" if loss == "dr_grpo" else "dapo", "loss_type")
    if loss not in ("dapo", "dr_grpo"):
        file.lose("dapo takes its place, which weighs each token of a step alike", "loss_type")
    scaling = file.get("scale_rewards", str, "group").lower()
    if scaling in (("none", "false") if loss == "dr_grpo" else ("group", "true")):
        file.used("train.grpo.loss", "scale_rewards")
    else:
        why = "dapo divides advantages by their group's deviation, and dr_grpo does not"
        file.lose(why, "scale_rewards")
        file.draft.note(f"Rewards are scaled otherwise: here {why}.")
    if file.get("mask_truncated_completions", bool):
        file.set("train.grpo.cut_off", "ignore", "mask_truncated_completions")
    file.skip("each batch makes one update, so no ratio is clipped", "epsilon", "epsilon_high")
    template_options(file)
    return file.count("num_generations", 8)


def template_options(file: RecipeOptions) -> None:
    options = file.group("chat_template_kwargs")
    for key in options.nodes:
        if key.isidentifier() and options.holds(key, str):
            text = options.get(key, str, "")
            value = text if options.nodes[key].quoted else guess(text)
            options.set(f"data.template_options.{key}", value, key)


def _reward(name: str) -> str | None:
    module, _, function = (f"trl.rewards.{name}" if name in _TRL_REWARDS else name).rpartition(".")
    if not all(part.isidentifier() for part in (*module.split("."), function)):
        return None
    file = f"{module.replace('.', '/')}.py"
    return f"{file if Path(file).is_file() else module}:{function}"
