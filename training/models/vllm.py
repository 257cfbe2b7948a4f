"""What vLLM cannot load of a LoRA adapter."""

from collections.abc import Mapping
from typing import Any

_UNSUPPORTED = {
    "use_dora": "is a DoRA adapter",
    "trainable_token_indices": "holds trained token embeddings",
    "modules_to_save": "holds whole modules",
}


def vllm_refusal(adapter_config: Mapping[str, Any]) -> str | None:
    """A sentence, if vLLM will refuse the adapter that peft describes so."""
    reasons = [reason for key, reason in _UNSUPPORTED.items() if adapter_config.get(key)]
    return f"vLLM will refuse the adapter, which {' and '.join(reasons)}." if reasons else None
