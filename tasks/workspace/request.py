"""Which experiment a launch means, given a name and overrides, and what is recorded of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...training.disk.digests import digest_of
from ...training.errors import UserError
from ..config.ancestry import link_parents
from ..config.launched import Variant, editing_launched
from ..config.params import Params, check_name
from .bookkeeping.attempt import last_attempt
from .identity.changes import shaping_settings
from .identity.resolution import Resolution, remember, resolve
from .layout import Layout
from .table import STAGES


@dataclass(frozen=True)
class RunRequest:
    layout: Layout
    overrides: list[str]
    """Those that hold for this launch only."""
    variant: Variant | None
    """What launched.yaml has to record, if anything."""
    resolution: Resolution


def read_request(
    root: Path, name: str, overrides: Sequence[str] = (), as_name: str | None = None
) -> RunRequest:
    """Overrides that give other weights make a new experiment, so that none is overwritten."""
    params = Params.read(root)
    wanted = params.load(name, overrides)
    is_same = _shape(params, name) == _shape(params, name, overrides)
    if is_same and as_name in (None, name):
        target, transient = name, list(overrides)
        variant = None if name in params.names else Variant(extends=name)
    else:
        transient = [override for override in overrides if _is_transient(override)]
        base = params.launched.get(name, Variant(extends=name))
        persistent = [override for override in overrides if not _is_transient(override)]
        variant = Variant(extends=base.extends, overrides=(*base.overrides, *persistent))
        target = as_name or _derive_name(params, base.extends, shaping_settings(wanted))
        _check_free(params, target, variant)
    if variant:
        params = replace(params, launched=params.launched | {target: variant})
    return RunRequest(
        Layout(root, target), transient, variant, resolve(root, params, target, transient)
    )


@contextmanager
def recorded(request: RunRequest) -> Iterator[None]:
    """Make the experiment known to DVC. If it is refused before it trains, take that back."""
    root, name = request.layout.root, request.layout.name
    with editing_launched(root) as launched:
        before = launched.launched.get(name)
        if request.variant:
            launched.launched[name] = request.variant
    remember(root, request.resolution)
    try:
        yield
    except UserError:
        attempt, stages = last_attempt(request.layout), list(STAGES)
        has_trained = attempt and attempt.stage in stages[stages.index("train") :]
        if request.variant not in (None, before) and not has_trained:
            with editing_launched(root) as launched:
                launched.launched.pop(name, None)
                launched.launched |= {name: before} if before else {}
                link_parents(root, launched)
        raise


def find_checkpoint(request: RunRequest, named: str, stages: Sequence[str]) -> Path:
    """A checkpoint by its path, or by its step: `step-20` or `20`."""
    if "train" not in stages:
        raise UserError("--resume is for the train stage, and --until stops before it.")
    if (Path(named) / "checkpoint.json").is_file():
        return Path(named).resolve()
    # A name stands for the last of these: the one of the present settings, or else the newest.
    layout = request.layout
    own = request.resolution.run.fingerprint
    saved = sorted(
        layout.checkpoints.glob("*/step-*"),
        key=lambda path: (path.parent.name == own, path.stat().st_mtime),
    )
    by_name = {path.name: path for path in saved}
    if found := by_name.get(named) or by_name.get(f"step-{named}"):
        return found
    raise UserError(
        f"--resume {named}: there is no such checkpoint. "
        f"{layout.name} has {', '.join(by_name) or 'none'}."
    )


def _is_transient(override: str) -> bool:
    """A window or a last command is for one launch, and a notice's URL is a secret."""
    return override.partition("=")[0].strip().split(".")[0] in ("window", "finish")


def _shape(params: Params, name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    try:
        return shaping_settings(params.load(name, overrides))
    except UserError:  # a preset may leave its data for an override to name
        return {}


def _derive_name(params: Params, stem: str, shape: dict[str, Any]) -> str:
    """The same change always gets the same name, however it is spelt."""
    base = _shape(params, stem)
    changes = {key: shape.get(key) for key in base | shape if base.get(key) != shape.get(key)}
    return f"{stem[:73]}-{digest_of(changes)[:6]}"


def _check_free(params: Params, name: str, variant: Variant) -> None:
    check_name(name)
    if name in params.experiments or (name in params.presets and name != variant.extends):
        raise UserError(f"params.yaml already has {name}. Choose another --name, or edit it there.")
