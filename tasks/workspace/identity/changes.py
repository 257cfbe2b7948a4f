"""What makes one run's weights differ from another's, in words."""

import json
from typing import Any

from ....training.settings.experiment import Experiment
from ..inputs.code import sources_by_stage
from ..resolved import Resolved, RunRecord
from ..table import SHAPE_THE_MODEL

_MAX_VALUE_LENGTH = 60


def shaping_settings(settings: Experiment) -> dict[str, Any]:
    """Those that can change the weights, and are not at their defaults."""
    return {
        f"{section}.{key}": value
        for stage in SHAPE_THE_MODEL
        for section, values in settings.identity(stage).items()
        for key, value in values.items()
    }


def changes_between(old: Resolved, new: Resolved) -> list[str]:
    before, after = (shaping_settings(resolved.experiment) for resolved in (old, new))
    changes = [
        f"{key} changed from {_shown(before.get(key))} to {_shown(after.get(key))}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    edited = {
        path: None
        for stage in SHAPE_THE_MODEL
        for path, digest in new.inputs.get(stage, {}).items()
        if old.inputs.get(stage, {}).get(path, digest) != digest
    }
    for source in sources_by_stage(new.experiment)["train"]:
        then, now = old.code.get(source, {}), new.code.get(source, {})
        edited |= {path: None for path, digest in now.items() if then.get(path, digest) != digest}
    changes += [f"the content of {path} changed" for path in edited]
    if new.parent and new.parent == old.parent and old.run.parent_export != new.run.parent_export:
        changes.append(f"the model of {new.parent} changed")
    return changes or [_unnamed_change(old.run, new.run)]


def _unnamed_change(old: RunRecord, new: RunRecord) -> str:
    for stage in SHAPE_THE_MODEL:
        if old.identities[stage].contents != new.identities[stage].contents:
            return f"a file that the {stage} stage reads changed"
    if old.identities["download"].pins != new.identities["download"].pins:
        return "an image that the rows name changed"
    if old.identities["train"].pins != new.identities["train"].pins:
        return "code that the train stage runs changed"
    return "the starting model changed"


def _shown(value: Any) -> str:
    text = "its default" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 3]}..."
