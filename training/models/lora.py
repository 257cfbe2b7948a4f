"""LoRA through peft, which is imported only when it is asked for."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from ..errors import UserError
from ..settings.model import LoraSettings


def add_adapter(model: Any, lora: LoraSettings) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # pyright: ignore[reportArgumentType]
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    try:
        adapted: Any = get_peft_model(model, config)
    except ValueError as error:
        linear = {
            n.rpartition(".")[2] for n, m in model.named_modules() if isinstance(m, nn.Linear)
        }
        raise UserError(
            f"model.lora.targets does not fit this model: {error} "
            f"Its linear layers are {', '.join(sorted(linear))}."
        ) from error
    # peft keeps a set, which would be exported in another order each time.
    chosen = adapted.peft_config["default"]
    chosen.target_modules = sorted(chosen.target_modules)
    return adapted


def has_adapter(model: nn.Module) -> bool:
    return hasattr(model, "get_base_model")


def without_adapter_shell(model: Any) -> Any:
    """The transformers model inside peft's wrapper. The adapter's layers stay in it."""
    return model.get_base_model() if has_adapter(model) else model


def merge_adapter(model: Any) -> Any:
    """A plain fp32 model on the CPU. peft would round a merge into 4-bit weights back to 4 bits."""
    if not getattr(model, "is_loaded_in_4bit", False):
        return model.cpu().float().merge_and_unload()
    modules = model.cpu().get_base_model().named_modules()
    adapters = {name: module for name, module in modules if hasattr(module, "get_delta_weight")}
    plain = model.unload().dequantize().float()
    for name, adapter in adapters.items():
        plain.get_submodule(name).weight.data += adapter.get_delta_weight("default").detach()
    return plain


def four_bit_loading(dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """The arguments with which `from_pretrained` loads QLoRA's frozen weights."""
    require_bitsandbytes("model.lora.quantize")
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": config, "device_map": {"": device}}


def keep_four_bit_weights_trainable(model: nn.Module) -> None:
    """On a CPU with AVX-512 bf16, bitsandbytes would repack them for inference, and for good, in
    the first pass that evaluates the model."""
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False


def require_bitsandbytes(key: str) -> None:
    if not find_spec("bitsandbytes"):
        raise UserError(f"{key} needs bitsandbytes. Install Fournée with its `quantize` extra.")
