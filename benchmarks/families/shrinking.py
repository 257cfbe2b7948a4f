"""A tiny config of any family: its default one, with each size cut and each kind of layer kept."""

from typing import Any

from transformers import CONFIG_MAPPING

from tests.tiny import VOCABULARY

_SPELLINGS = {
    0: "pad_token_id",
    1: """bos_token_id num_expert_group n_group topk_group n_groups mamba_n_groups mamba_ngroups
        first_k_dense_replace num_dense_layers n_shared_experts decoder_start_token_id""",
    2: """eos_token_id num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts index_n_heads
        num_experts_per_token o_groups zero_expert_num depth linear_num_key_heads""",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads
        decoder_attention_heads encoder_attention_heads num_kv_heads kv_n_heads mamba_n_heads
        mamba_num_heads n_mamba_heads linear_num_value_heads linear_num_heads num_experts
        num_local_experts n_routed_experts moe_num_experts swa_num_attention_heads
        swa_num_key_value_heads num_global_key_value_heads""",
    8: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
        state_size mamba_d_state ssm_state_size mamba_dt_rank time_step_rank chunk_size
        mamba_chunk_size qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input
        laurel_rank adapter_rank""",
    16: """head_dim qk_head_dim v_head_dim swa_head_dim swa_v_head_dim global_head_dim kv_channels
        kv_lora_rank q_lora_rank o_lora_rank index_head_dim linear_key_head_dim linear_head_dim
        linear_value_head_dim""",
    32: """mamba_d_head mamba_head_dim mamba_headdim moe_intermediate_size expert_ffn_hidden_size
        shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size""",
    64: """hidden_size n_embd d_model embed_dim emb_dim embedding_size embedding_dim lru_width
        word_embed_proj_dim attention_hidden_size input_embedding_size output_embedding_size
        out_hidden_size projection_dim adapter_in_dim adapter_out_dim adapter_input_size
        hidden_size_global text_hidden_size""",
    128: """intermediate_size ffn_dim n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size mamba_d_ssm""",
    256: "max_position_embeddings n_positions",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
}
_SIZES = {key: size for size, keys in _SPELLINGS.items() for key in keys.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")

# Where sizes depend on each other or the default config makes no model.
_ATTENDS_ONCE = ["linear_attention", "full_attention"]
_OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 3, 3],
            }
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"],
        "num_hidden_layers": 4,
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 0,
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "emu3": {"vocabulary_map": {}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "codebook_size": 8},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": _ATTENDS_ONCE},
    "hrm_text": {"num_layers_per_stack": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xlstm": {"qk_dim_factor": 1.0, "num_blocks": 2},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
    },
    "zamba2": {"attention_hidden_size": 128, "hybrid_layer_ids": [2]},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family: str) -> Any:
    return CONFIG_MAPPING[family].from_dict(_shrunk(CONFIG_MAPPING[family]().to_dict()))


def _shrunk(values: dict[str, Any]) -> dict[str, Any]:
    depth = next((values[key] for key in _DEPTHS if values.get(key)), 0)
    by_layer = {k: v for k, v in values.items() if isinstance(v, list) and len(v) == depth > 2}
    kinds = [str([column[layer] for column in by_layer.values()]) for layer in range(depth)]
    kept = sorted({0, 1, *sorted(map(kinds.index, kinds))})[:4] if depth else []
    small = dict(values)
    for key, value in values.items():
        size = _SIZES.get(key)
        if key in by_layer:
            small[key] = [size or value[layer] for layer in kept]
        elif key == "per_layer_config" and value:
            own = {int(layer): changes for layer, changes in value.items()}
            small[key] = {new: _shrunk(own[old]) for new, old in enumerate(kept) if old in own}
        elif key.endswith("_config") and isinstance(value, dict):
            small[key] = _shrunk(value)
        elif key in _DEPTHS and value:
            small[key] = len(kept)
        elif size is not None and ((type(value) is int and value) or _must_be_set(key, values)):
            small[key] = size
    if values.get("head_dim") and values["head_dim"] == values.get("qk_rope_head_dim"):
        small["head_dim"] = small["qk_rope_head_dim"]  # latent attention turns only this part
    return small | _OWN.get(values.get("model_type", ""), {})


def _must_be_set(key: str, values: dict[str, Any]) -> bool:
    return key in ("head_dim", "num_experts_per_tok") and values[key] is None
