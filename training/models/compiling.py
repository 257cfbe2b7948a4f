"""torch.compile, restricted to the graphs that were checked before training."""

from collections.abc import Callable
from typing import Any

import torch
import torch.compiler.config

from ..system.internals import dynamic_shape_compilation

_RECOMPILE_LIMIT = 64  # kinds of layer, with and without gradients, a shared prefix or dropout
# This fusion is chosen by the number of tokens, so each side of its thresholds needs a new graph.
_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}
_WHEN_FROZEN = "eager_on_recompile"


class Compiled:
    """A compiled function. Once `frozen`, a call that matches none of its graphs runs eagerly."""

    def __init__(self, function: Callable[..., Any], dynamic: bool = True) -> None:
        self._function = torch.compile(function, dynamic=dynamic, options=_OPTIONS)
        self.frozen = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.frozen:
            with torch.compiler.set_stance(_WHEN_FROZEN):
                return self._function(*args, **kwargs)
        config = torch.compiler.config  # past its limit of 8, torch would stop compiling
        config.recompile_limit = max(config.recompile_limit, _RECOMPILE_LIMIT)
        with dynamic_shape_compilation():
            return self._function(*args, **kwargs)
