"""What checkpoints of earlier releases do not record, recovered from what they hold.

A checkpoint is never rewritten. The run's next one records the result, so this runs once a run.
"""

from collections.abc import Collection
from pathlib import Path

import torch

from ..errors import UserError
from ..models.loading import build_skeleton
from ..models.towers import tower_parameters
from ..models.trainable import LoraTargets, Trainable
from ..settings.model import ModelSettings
from .tensors import saved_weight_names


def infer_trainable(checkpoint: Path, settings: ModelSettings) -> Trainable:
    """From the names of its tensors. Release 0.1 trained vision and audio towers too, and put an
    adapter on every linear layer and on nothing else. Later releases chose as a new run does."""
    saved = saved_weight_names(checkpoint)
    if lora := settings.lora:
        targets = LoraTargets(tuple(lora.targets) if lora.targets else None)
        return Trainable(targets if _adapts(targets, saved, settings) else None)
    skeleton = build_skeleton(settings, None, None)
    towers = tower_parameters(skeleton)
    return Trainable(towers=any(p in towers and n in saved for n, p in skeleton.named_parameters()))


def _adapts(targets: LoraTargets, saved: Collection[str], settings: ModelSettings) -> bool:
    try:
        model = build_skeleton(settings, None, None, torch.float32, targets)
    except UserError:
        return False
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    return trained == set(saved) - dict(model.named_buffers()).keys()
