"""The frozen model that a run is held against: a teacher, or the model that it started from."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..data.tokens.tokenizer import load_tokenizer
from ..disk.digests import digest_of, file_digest
from ..disk.files import expand_home
from ..errors import UserError
from ..models.loading import build_model
from ..network import hub
from ..settings.model import ModelSettings


def load_teacher(teacher: ModelSettings, tokenizer: Any, dtype: torch.dtype) -> nn.Module:
    """`tokenizer` is the student's."""
    try:
        refuse_other_tokens(load_tokenizer(str(teacher.name), teacher.revision), tokenizer)
        return build_model(teacher, tokenizer, dtype=dtype).requires_grad_(False)
    except UserError as error:
        raise UserError(f"train.teacher ({teacher.name}): {error}") from None


def teacher_version(teacher: ModelSettings) -> str:
    """Its commit on the Hub, or a digest of its folder's weights."""
    folder = Path(expand_home(str(teacher.name)))
    if not folder.is_dir():
        return hub.pin(str(teacher.name), teacher.revision, "model")
    weights = sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
    return digest_of([file_digest(path) for path in weights], 12)


def refuse_other_tokens(teacher: Any, student: Any) -> None:
    """An equal size proves nothing: each id must spell the same for both."""
    theirs, ours = ({n: text for text, n in t.get_vocab().items()} for t in (teacher, student))
    if differing := sorted(n for n in theirs.keys() | ours.keys() if theirs.get(n) != ours.get(n)):
        first = differing[0]
        raise UserError(
            f"Its tokenizer differs from the student's in {len(differing):,} token(s). The id "
            f"{first} is {theirs.get(first)!r} for the teacher and {ours.get(first)!r} for the "
            "student. Choose a teacher of the student's own family."
        )


def frozen_copy(model: nn.Module) -> nn.Module:
    """Weights that are frozen already are shared, so beside an adapter it costs almost nothing."""
    shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return deepcopy(model, shared).requires_grad_(False)
