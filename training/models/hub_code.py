"""Nothing that is fetched from the Hub is ever run.

Left alone, transformers swaps parts of a pretrained model for kernels from the Hub, and
bitsandbytes fetches one as it is imported. No commit pins that code, and offline it is missing.
"""

import logging
import os
from typing import Any

from torch import nn
from transformers.utils.import_utils import is_env_variable_true

from ..system.internals import before_kernel_loads

_SWITCH = "USE_HUB_KERNELS"  # transformers reads it at each use


def forbid_hub_code() -> None:
    """Turn Hub kernels off here and in child processes, unless the environment asks for them."""
    os.environ.setdefault(_SWITCH, "0")
    before_kernel_loads(_refuse_unless_allowed)
    on_import = logging.getLogger("bitsandbytes.backends.cpu.ops")  # it falls back, and warns
    on_import.addFilter(lambda record: _SWITCH not in record.getMessage())


def drop_hub_kernels(model: nn.Module) -> None:
    """Remove the Hub kernels of a model that was loaded before this library was imported."""
    parts: list[Any] = [part for part in model.modules() if getattr(part, "use_kernels", False)]
    if parts and not is_env_variable_true(_SWITCH):
        os.environ[_SWITCH] = "1"  # or transformers refuses even to take them out
        try:
            for part in parts:
                part.reset_kernels()
        finally:
            os.environ[_SWITCH] = "0"


def _refuse_unless_allowed(repository: str) -> None:
    if not is_env_variable_true(_SWITCH):
        raise ImportError(
            f"The kernel {repository} was asked for, and Fournée runs no code from the Hub. "
            f"Set {_SWITCH}=1 to allow it."
        )
