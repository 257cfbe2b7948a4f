"""The frozen reference model of a run: a teacher, or a copy of the starting model."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn

from ..checkpoints.origin import StartingWeights
from ..data.tokens.tokenizer import load_tokenizer
from ..disk.digests import digest_of, file_digest
from ..disk.files import expand_home
from ..distributed.wrapping import Unwrapped
from ..errors import UserError
from ..forward.fast_path import choose_path
from ..forward.language_model import LanguageModelWithLoss
from ..forward.long_context import MIN_LONG_TOKENS
from ..models.loading import build_model
from ..network import hub
from ..optim.precision import Precision
from ..settings.model import ModelSettings
from .setup import Setup


def load_reference(
    setup: Setup, parallel: Unwrapped, precision: Precision, start: StartingWeights
) -> LanguageModelWithLoss:
    """Whole on every device, and on the fastest path that passes its trial."""
    if teacher := setup.recipe.teacher_model:
        model = _load_teacher(teacher, setup.tokenizer, precision)
    else:
        start.require_unchanged()
        model = _frozen_copy(parallel.gathered().model)
    reference = LanguageModelWithLoss(model.to(precision.device), setup.algorithm)
    samples, packed = setup.examples.first_samples(), setup.settings.hardware.fast_path
    is_long = setup.examples.longest >= MIN_LONG_TOKENS
    choose_path(reference, samples, precision, packed=packed, gradients=False, long_context=is_long)
    return reference


def _load_teacher(teacher: ModelSettings, tokenizer: Any, precision: Precision) -> nn.Module:
    """`tokenizer` is the student's."""
    try:
        _require_same_tokens(load_tokenizer(str(teacher.name), teacher.revision), tokenizer)
        model = build_model(teacher, tokenizer, dtype=precision.dtype, device=precision.device)
        return model.requires_grad_(False)
    except UserError as error:
        raise UserError(f"train.teacher ({teacher.name}): {error}") from None


def teacher_version(teacher: ModelSettings) -> str:
    """Its commit on the Hub, or a digest of its folder's weights."""
    folder = Path(expand_home(str(teacher.name)))
    if not folder.is_dir():
        return hub.pin(str(teacher.name), teacher.revision, "model")
    weights = sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
    return digest_of([file_digest(path) for path in weights], 12)


def _require_same_tokens(teacher: Any, student: Any) -> None:
    """An equal size proves nothing: each id must be the same token for both."""
    theirs, ours = ({n: text for text, n in t.get_vocab().items()} for t in (teacher, student))
    if differing := sorted(n for n in theirs.keys() | ours.keys() if theirs.get(n) != ours.get(n)):
        first = differing[0]
        raise UserError(
            f"Its tokenizer differs from the student's in {len(differing):,} token(s). The id "
            f"{first} is {theirs.get(first)!r} for the teacher and {ours.get(first)!r} for the "
            "student. Choose a teacher of the student's own family."
        )


def _frozen_copy(model: Any) -> nn.Module:
    """Weights that are frozen already are shared, so with an adapter it costs almost nothing."""
    shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return deepcopy(model, shared).requires_grad_(False)
