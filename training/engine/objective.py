"""Earlier names, until their callers have moved."""

from .model_with_loss import Batch, map_tensors
from .model_with_loss import CustomModelWithLoss as CustomObjective
from .model_with_loss import ModelWithLoss as Objective

__all__ = ["Batch", "CustomObjective", "Objective", "map_tensors"]
