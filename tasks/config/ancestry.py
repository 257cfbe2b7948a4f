"""Which experiment starts from which, by `model.experiment`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...training.errors import UserError, did_you_mean
from .launched import Launched, Variant
from .params import Params


def check_ancestry(params: Params, name: str) -> None:
    chain = [name]
    known = [*params.names, *params.presets]
    while parent := params.parent_of(chain[-1]):
        if parent not in known:
            raise UserError(
                f"model.experiment of {chain[-1]} is {parent}, which is not an experiment or "
                "preset." + did_you_mean(parent, known)
            )
        if parent in chain:
            cycle = " starts from ".join([*chain, parent])
            raise UserError(f"{cycle}, which is a cycle. Change one model.experiment.")
        params.load(parent)
        chain.append(parent)


def link_parents(root: Path, launched: Launched) -> None:
    """Record each experiment's parent, as dvc.yaml cannot follow `extends` to find it.

    Also pin the built-in presets in use, so that no later release changes these experiments.
    """
    params = Params.read(root)
    params = replace(params, launched=launched.launched)
    launched.parents, waiting = {}, params.names
    while waiting:
        name = waiting.pop(0)
        with suppress(UserError):  # that experiment's own settings stage will say so
            launched.pinned_presets = params.built_in_under(name) | launched.pinned_presets
            if parent := params.parent_of(name):
                check_ancestry(params, name)
                launched.parents[name] = parent
                if parent not in params.names:
                    launched.launched[parent] = Variant(extends=parent)
                    waiting.append(parent)
