"""Brings dvc.yaml and prefect.yaml up to date by adding what they lack, so users' edits stay."""

import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ....training.disk.digests import digest_of
from ....training.disk.files import write_atomically
from ....training.errors import UserError
from ..table import EACH, PREPARATIONS, STAGES, Stage

log = logging.getLogger(__name__)

SHIPPED = Path(__file__).resolve().parents[3]
"""Holds the checkout's own workspace files, in a wheel as well (see package-data)."""

_STAMP = "# Fournée last added to this file for {}, and keeps your edits.\n"
_PIPELINE_HEADER = """\
# The pipeline of every experiment: `dvc dag` draws it. Settings belong in params.yaml.
# No stage depends on that file. The settings stage writes one identity file for each later stage,
# holding only what can change that stage's result. Add stages of your own if you like.
"""
_COMMAND = "exec sh .dvc/stage.sh {} '${{key}}'"
# A name is not yet checked when it reaches the first stages, so they take it from DVC's variable.
_UNCHECKED_COMMAND = """exec sh -c 'exec sh .dvc/stage.sh {} "\\${{DVC_STAGE##*@}}"'"""
_RETIRED = {_COMMAND.format(name) for name in PREPARATIONS}
_OUTPUTS = ("outs", "metrics", "plots")


def upgrade_pipeline_files(root: Path) -> None:
    """A stamp says what a file was last given, so what a user deletes stays out until the next."""
    deploying = yaml.safe_load((SHIPPED / "prefect.yaml").read_bytes())
    del deploying["deployments"]  # those name presets, which are the user's
    for path, wanted in ((root / "dvc.yaml", pipeline()), (root / "prefect.yaml", deploying)):
        text = path.read_text("utf-8-sig") if path.exists() else ""
        stamp = _STAMP.format(digest_of(wanted, 8))
        if not text or stamp in text:
            continue
        text = re.sub(_STAMP.format(r"\w+"), "", text)
        present = _parse(text, path)
        changes = list(_complete(present, wanted))
        try:
            write_atomically(path.resolve(), stamp + (_dump(present) if changes else text))
        except OSError as error:  # a workspace that may only be read can still be looked at
            log.warning("%s could not be upgraded: %s.", path.name, error.strerror)
            continue
        if changes:
            log.info("Upgraded %s, keeping your edits: %s.", path.name, "; ".join(changes))


def pipeline_text() -> str:
    return _STAMP.format(digest_of(pipeline(), 8)) + _PIPELINE_HEADER + _dump(pipeline())


def pipeline() -> dict[str, Any]:
    stages = {
        name: {
            "foreach": "${parents}" if name == "origin" else "${experiments}",
            "do": _definition(name, stage),
        }
        for name, stage in (PREPARATIONS | STAGES).items()
    }
    # Only the settings tell which data files to look at.
    stages["settings"]["do"]["always_changed"] = True
    return {"vars": ["launched.yaml"], "stages": stages}


def _definition(name: str, stage: Stage) -> dict[str, Any]:
    has_identity = name in STAGES and EACH.identities not in stage.deps
    files = {"deps": [EACH.identity(name), *stage.deps] if has_identity else stage.deps}
    files |= {kind: getattr(stage, kind) for kind in _OUTPUTS}
    options = stage.options
    if name in STAGES:  # an uncached output also turns DVC's run cache off: the store does that job
        files["outs"] = [*files["outs"], EACH.manifest(name)]
        options = options | {EACH.manifest(name): {"cache": False}}
    return {"cmd": (_COMMAND if name in STAGES else _UNCHECKED_COMMAND).format(name)} | {
        kind: [{str(p): options[p]} if p in options else str(p) for p in paths]
        for kind, paths in files.items()
        if paths
    }


def _complete(present: Any, wanted: dict[str, Any], where: str = "") -> Iterator[str]:
    """Add to `present` what it lacks of `wanted`, and say what that was."""
    if not isinstance(present, dict):
        return
    for key, value in wanted.items():
        if where and isinstance(value, list):
            kinds = _OUTPUTS if key in _OUTPUTS else [key]
            listed = [_path(entry) for kind in kinds for entry in present.get(kind) or []]
            for entry in (entry for entry in value if _path(entry) not in listed):
                present[key] = [*(present.get(key) or []), entry]
                yield f"added {_path(entry)} to the {key} of {where}"
        elif key not in present:
            present[key] = value
            yield f"added {key}" + (f" to {where}" if where else "")
        elif isinstance(value, dict):
            yield from _complete(present[key], value, where if key == "do" else key)
        elif key == "cmd" and str(present[key]) in _RETIRED:
            present[key] = value
            yield f"renewed the cmd of {where}"


def _path(entry: Any) -> Any:
    return next(iter(entry), None) if isinstance(entry, dict) else entry


def _editor() -> Any:
    from ruamel.yaml import YAML  # unlike PyYAML, it keeps comments and anchors

    editor = YAML()
    editor.preserve_quotes, editor.width = True, 1000
    editor.indent(mapping=2, sequence=4, offset=2)
    return editor


def _parse(text: str, path: Path) -> Any:
    from ruamel.yaml import YAMLError

    try:
        return _editor().load(text)
    except YAMLError as error:
        raise UserError(f"{path.name} is not valid YAML. Fix it: {error}") from None


def _dump(fields: Any) -> str:
    _editor().dump(fields, text := io.StringIO())
    return text.getvalue()
