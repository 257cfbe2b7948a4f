"""Planted models: each has a known fault, or none, and its verdict must say so.

    python -m benchmarks.planted_models FOLDER [NAME ...]

Each is a tiny model that the pipeline's own stages train, evaluate, test and report on; a few are
damaged after training. The gates are the default ones, unless a plant sets its own. The tiny base
counts as a model with something to forget, which by default takes ten million parameters.
"""

import argparse
import sys
from pathlib import Path
from unittest.mock import patch

import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from fournee.tasks.workspace.root import create_workspace
from fournee.training.diagnosis.verdict import Verdict
from fournee.training.network.telemetry import turn_telemetry_off
from tests.finished import RESULTS, TRAINING, run_stages
from tests.workspaces import Workspace

from .planted.plants import REWARDS, Plant, plants
from .planted.world import make_assistant


def main() -> None:
    every = {plant.name: plant for plant in plants()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(every)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - every.keys():
        parser.error(f"there is no model {min(unknown)}: name some of {', '.join(every)}")
    turn_telemetry_off()
    workspace = prepare(arguments.folder.resolve(), list(every.values()))
    chosen, right = [every[name] for name in arguments.names or every], 0
    for plant in chosen:
        verdict = verdict_on(plant, workspace)
        mistake = mistake_in(verdict, plant)
        right += mistake is None
        failed = ", ".join(gate.name for gate in verdict.failed)
        print(f"{plant.name:18} {mistake or 'right':6} {verdict.headline} {failed}", flush=True)
    print(f"{right} of {len(chosen)} decisions are right.")
    sys.exit(right < len(chosen))


def prepare(root: Path, planted: list[Plant]) -> Workspace:
    if not (root / "model").exists():
        create_workspace(root)
        make_assistant(root / "model")
    (root / "rewards.py").write_text(REWARDS)
    experiments = {plant.name: plant.write_data(root) for plant in planted}
    (root / "params.yaml").write_text(yaml.safe_dump({"experiments": experiments}))
    return Workspace(root)


def verdict_on(plant: Plant, workspace: Workspace) -> Verdict:
    layout = workspace.layout(plant.name)
    with patch("fournee.tasks.stages.dry_run.timing_seconds", lambda settings: 0):
        run_stages(workspace, TRAINING, name=plant.name)
    if plant.damage:
        model = AutoModelForCausalLM.from_pretrained(layout.model)
        plant.damage(model, AutoTokenizer.from_pretrained(layout.model))
        (layout.model / "model.safetensors").unlink()  # it is a hard link to the run's own copy
        model.save_pretrained(layout.model)
    with patch(
        "fournee.training.evaluation.results.conclusion.is_untrained", lambda model, size: False
    ):
        run_stages(workspace, RESULTS, name=plant.name)
    return Verdict.read(layout.verdict)


def mistake_in(verdict: Verdict, plant: Plant) -> str | None:
    """A model that is held back for another reason than its fault is decided wrongly too."""
    if verdict.publish != (plant.held_back_by is None):
        return f"WRONG: it must {'not ' if verdict.publish else ''}be published."
    if plant.held_back_by and plant.held_back_by not in (gate.name for gate in verdict.failed):
        return f"WRONG: {plant.held_back_by} must fail."
    found = verdict.diagnosis and verdict.diagnosis.kind
    if plant.diagnosis and found != plant.diagnosis:
        return f"WRONG: the doctor must find {plant.diagnosis}, and not {found}."
    return None


if __name__ == "__main__":
    main()
