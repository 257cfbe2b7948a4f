"""The training library. It knows nothing of Prefect, DVC or a workspace.

Names load on first use, so that reading settings or records does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .algorithms.base import Loss as Loss
    from .algorithms.base import Objective as Objective
    from .algorithms.base import Scores as Scores
    from .algorithms.on_policy import OnPolicy as OnPolicy
    from .callbacks import Callback as Callback
    from .data.library import load_tokens as load_tokens
    from .errors import FourneeError as FourneeError
    from .models.export import save as save
    from .models.loading import load as load
    from .models.shape import ModelShape as ModelShape
    from .planning.devices import detect_devices as detect_devices
    from .planning.memory_estimate import estimate_memory as estimate_memory
    from .sample import Group as Group
    from .scoring.metric import score as score
    from .trainer import Trainer as Trainer

_HOMES = {
    "Callback": "callbacks",
    "FourneeError": "errors",
    "Group": "sample",
    "Loss": "algorithms.base",
    "ModelShape": "models.shape",
    "Objective": "algorithms.base",
    "OnPolicy": "algorithms.on_policy",
    "Scores": "algorithms.base",
    "Trainer": "trainer",
    "detect_devices": "planning.devices",
    "estimate_memory": "planning.memory_estimate",
    "load": "models.loading",
    "load_tokens": "data.library",
    "save": "models.export",
    "score": "scoring.metric",
}
__all__ = list(_HOMES)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
