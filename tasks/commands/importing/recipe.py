"""Which tool a file is for, and the valid experiment that it gives."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ....training.errors import UserError
from ...config.document import parse_value
from ...config.params import Params, check_name
from ...config.validation import validate
from . import axolotl, llama_factory, trl
from .leftovers import account_for_the_rest
from .options import Draft, RecipeOptions
from .output import comments, experiment_text

_SIGNS = {  # keys that only this tool has, or only it and those before it
    "Axolotl": ("base_model",),
    "LLaMA-Factory": ("stage", "finetuning_type", "cutoff_len", "dataset", "template"),
    "TRL": ("model_name_or_path", "dataset_name", "per_device_train_batch_size"),
}


@dataclass(frozen=True)
class Imported:
    name: str
    tool: str
    text: str  # indented to stand under `experiments:`
    lost: list[str]


def import_recipe(
    path: Path, name: str | None = None, gpus: int | None = None, trainer: str | None = None
) -> Imported:
    name = name or _name_of(path)
    check_name(name)
    draft = Draft()
    file = RecipeOptions.read(path, draft)
    tool = next((tool for tool, keys in _SIGNS.items() if any(key in file for key in keys)), None)
    if tool is None:
        raise UserError(
            f"{path.name} is not a training recipe: it has neither Axolotl's base_model, nor the "
            "model_name_or_path of LLaMA-Factory and TRL."
        )
    if trainer and (tool != "TRL" or trainer not in trl.TRAINERS):
        raise UserError(f"--trainer is for TRL's files, and one of {', '.join(trl.TRAINERS)}.")
    if tool == "Axolotl":
        axolotl.convert(file, gpus)
    elif tool == "LLaMA-Factory":
        llama_factory.convert(file, gpus, path)
    else:
        trl.convert(file, gpus, path, trainer)
    account_for_the_rest(file)

    experiment = experiment_text(name, draft)
    validate(parse_value(experiment, f"{path.name} cannot be imported").entries(name)[name])
    lines = (comments(draft, tool, path.name) + experiment).split("\n")[:-1]
    text = "".join(f"\n  {line}" for line in lines)  # params.yaml may lack its last line feed
    lost = [key for key, (fate, _) in draft.fates.items() if fate == "lost"]
    return Imported(name, tool, text, lost)


def refuse_taken(name: str, root: Path) -> None:
    """A name that stands twice would make all of params.yaml unreadable."""
    taken: list[str] = []
    with suppress(UserError):  # no workspace is needed
        taken = Params.read(root).names
    if name in taken:
        raise UserError(f"params.yaml has an experiment called {name}. Give another --name.")


def _name_of(path: Path) -> str:
    name = re.sub(r"[^\w.-]+", "-", path.stem).strip("-_.")[:70]
    with suppress(UserError):
        check_name(name)
        return name
    return f"imported-{name}".rstrip("-")
