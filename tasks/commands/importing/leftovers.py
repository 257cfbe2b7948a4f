"""The keys that became no setting: each is either not needed or lost. An unknown one is lost."""

import re

from ...config.validation import guess
from .options import RecipeOptions

_NOT_NEEDED = {
    "credentials come from the environment": r"(.*_)?(hub|hf|auth|access|api)_(token|key)|token"
    r"|.*secret.*|.*password.*|.*webhook_url|env",
    "Fournée keeps its own folders and caches": r"(overwrite_)?output_dir|overwrite_cache|cache_dir"
    r"|dataset_prepared_path|skip_prepare_dataset|logging_dir|run_name|wandb_(name|run_id)"
    r"|trackio_run_name",
    "checkpoints are saved by the clock, and resumed by themselves": r"save_(steps|strategy"
    r"|total_limit|only_model|safetensors|on_each_node|first_step)|saves_per_epoch|hub_strategy"
    r"|auto_resume_from_checkpoints",
    "kernels are chosen for the device": r"(use_|enable_)?liger.*|flash_.*|s?dp_attention"
    r"|(xformers|flex|eager)_att.*|(attn|experts)_implementation|cut_cross_entropy|.*_kernels?"
    r"|use_(unsloth.*|scattermoe|sonicmoe|cache)|unsloth_.*|torch_compile.*|.*_fusion|tiled_mlp.*"
    r"|moe_grouped_gemm|gemma4_hybrid_attn_impl|llama4_linearized_experts|padding_free"
    r"|pad_to_(sequence_len|multiple_of)|eval_(sample_)?packing|precompute_ref_.*",
    "memory is planned from the device": r"(disable_)?(gradient|activation)_checkpointing.*"
    r"|(activation|layer)_offloading|use_reentrant_gc|recompute_granularity|low_cpu_mem_usage"
    r"|device_map|torch_empty_cache_steps|(per_device_)?eval_(batch_size|accumulation_steps)"
    r"|experimental_skip_move_to_device|qlora_sharded_model_loading|use_cpu",
    "the model is spread over the devices that are there": r"fsdp.*|deepspeed|ddp.*|local_rank"
    r"|.*_parallel(_size)?|dp_(shard|replicate)_size|use_ray|ray_.*|overlap_.*"
    r"|use_distributed_optimizer",
    "data is streamed and prepared once": r"dataloader_(num_workers|pin_memory|prefetch_factor"
    r"|persistent_workers)|preprocessing_.*|dataset_(num_proc|processes|streaming)|streaming.*"
    r"|buffer_size|remove_unused_columns|ds_type",
    "classes and formats are read from the model": r"(model|tokenizer|processor)_type"
    r"|tokenizer_(use_fast|legacy)|use_fast_tokenizer|is_.*_derived_model|(torch_)?dtype"
    r"|lora_fan_in_fan_out|pad_token|eot_tokens|base_model_ignore_patterns",
    "Fournée samples by itself": r"use_vllm|vllm.*",
    "each run has its own log and report": r"plot_loss|log_.*|logging_(strategy|first_step)"
    r"|disable_tqdm|debug|strict|do_(train|eval)|eval_on_start|include_.*|num_completions_to_print",
    "a loss spike is rolled back (see `repair`)": r"loss_watchdog_.*",
}
_LOST = {
    "only Trackio and W&B are logged to (see `tracking`)": r"(use_)?(swanlab|mlflow|comet|otel"
    r"|tensorboard).*",
    "the adapter trains only its own weights": r"lora_modules_to_save|additional_target",
    "this run starts from the base model; merge the old weights and name that folder": r"resume_"
    r"from_checkpoint|lora_model_dir|adapter_name_or_path",
    "no weights are frozen, except under LoRA": r"unfrozen_parameters|freeze_trainable_.*",
    "the frozen weights are held in 16 bits, or in 4 with model.lora.quantize": r"load_in_8bit",
    "rows are shuffled in each pass": r"group_by_length|curriculum_sampling|disable_shuffling"
    r"|train_sampling_strategy|shuffle_.*",
    "the model's own code is not run; its class must be in transformers": r"trust_remote_code",
}
_AS_HERE: dict[str, object] = {  # the value at which a key changes nothing, where that is not off
    **dict.fromkeys(
        (
            *("shuffle_merged_datasets", "disable_dropout", "average_tokens_across_devices"),
            *("ignore_pad_token_for_loss", "freeze_vision_tower", "freeze_multi_modal_projector"),
            *("double_quantization", "pretrain_multipack_attn"),
        ),
        True,
    ),
    **dict.fromkeys(("top_p", "repetition_penalty", "num_iterations", "top_entropy_quantile"), 1),
    **dict.fromkeys(("bnb_4bit_quant_type", "quantization_type"), "nf4"),
    "quantization_method": "bnb",
    "lora_task_type": "CAUSAL_LM",
    "truncation_mode": "keep_start",
    "train_sampling_strategy": "random",
    "importance_sampling_level": "token",
    "multi_objective_aggregation": "sum_then_normalize",
    "f_divergence_type": "reverse_kl",
    "train_on_eos": "turn",
    "train_on_eot": "turn",
    "mix_strategy": "concat",
}


def account_for_the_rest(file: RecipeOptions) -> None:
    for options, key in list(file.unaccounted()):
        node = options.nodes[key]
        value = guess(node.value) if isinstance(node.value, str) else node.value
        if node.is_null or value in ("", [], {}):
            options.draft.fates[options.name_of(key)] = "not needed", "empty"
        elif why := _reason(_NOT_NEEDED, key):
            options.skip(why, key)
        elif value == _AS_HERE.get(key, False):
            options.skip("switched off, or as Fournée does it", key)
        elif why := _reason(_LOST, key):
            options.lose(why, key)
        else:
            meant = options.misspells(key)
            options.lose(f"a typo for {meant}?" if meant else "Fournée has no such setting", key)


def _reason(table: dict[str, str], key: str) -> str | None:
    return next((why for why, pattern in table.items() if re.fullmatch(pattern, key[:100])), None)
