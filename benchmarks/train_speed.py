"""Training speed and memory beside TRL's SFTTrainer, on the same model, samples and steps.

    python benchmarks/train_speed.py --data chats.jsonl
    python benchmarks/train_speed.py --data chats.jsonl --model smollm3 --random-weights

The last line printed is JSON. docs/benchmarks.md has the method.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from speed import machine
from speed.contenders import ABLATIONS, CONTENDERS, Outcome
from speed.workload import Workload, draw_round, model_settings, tokenize

from fournee.training import FourneeError
from fournee.training.models.shape import shape_of
from fournee.training.network.telemetry import turn_telemetry_off

_SHORT = ("Fournée", "TRL, tuned")
_QUIET_ENOUGH = 0.05
_LOSS_TOLERANCE = {"cpu": 1e-4, "cuda": 2e-2}


@dataclass(frozen=True)
class Round:
    tokens: int
    masked_flops: float  # the half of attention that causality lets every kernel skip
    outcomes: dict[str, Outcome]


def main() -> None:
    options = parse_options()
    turn_telemetry_off()
    names = list(ABLATIONS if options.ablate else _SHORT if options.short else CONTENDERS)
    model = model_settings(options.model, options.random_weights)
    on_cpu = options.device == "cpu"
    workload = Workload(
        model=model,
        device=options.device,
        batch_size=options.batch_size or (8 if on_cpu else 64),
        warmup=1 if on_cpu else 3,
        steps=options.steps or (1 if on_cpu else 6),
        lora=options.lora,
    )
    with TemporaryDirectory(prefix="fournee-speed-") as temporary:
        folder, rounds, peak = Path(temporary), [], 0.0
        store = tokenize(options, model, folder)
        shape, load = shape_of(model), machine.OtherLoad()
        for number in range(options.rounds or (1 if options.short else 3)):
            samples = draw_round(store, workload, number, folder)
            lengths = samples.lengths[workload.warmup * workload.batch_size :]
            outcomes = {}
            for name in names[:: -1 if number % 2 else 1]:
                peak = max(peak, machine.matrix_peak(options.device))
                outcomes[name] = run(name, folder)
                speed = lengths.sum() / outcomes[name].seconds
                print(f"Round {number + 1}, {name}: {speed:.1f} tokens/s", file=sys.stderr)
            rounds.append(Round(int(lengths.sum()), shape.attention_flops(lengths) / 2, outcomes))
    print(f"{options.model} on {machine.describe(options.device)}, peak {peak / 1e9:,.0f} GFLOP/s")
    report(rounds, peak, load.share(), _LOSS_TOLERANCE[options.device])


def run(name: str, folder: Path) -> Outcome:
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    ended = subprocess.run(
        [sys.executable, "-m", "speed", name, folder],
        env=os.environ | one_gpu | {"PYTHONPATH": path.rstrip(os.pathsep)},
        capture_output=True,
        text=True,
    )
    if ended.returncode:
        sys.exit(f"{name} failed:\n{ended.stderr[-4000:]}")
    return Outcome.read(folder / "outcome.json")


def report(rounds: list[Round], peak: float, other_load: float, tolerance: float) -> None:
    tokens = np.array([each.tokens for each in rounds])
    runs = {name: [each.outcomes[name] for each in rounds] for name in rounds[0].outcomes}
    seconds = {name: np.array([run.seconds for run in runs[name]]) for name in runs}
    memory = {name: max(run.peak_bytes for run in runs[name]) for name in runs}
    losses = {name: np.array([run.losses for run in runs[name]]) for name in runs}
    ours = "Fournée"
    lead = {name: seconds[name].sum() / seconds[ours].sum() for name in runs}

    print("| | Tokens/s (range) | Fournée's lead (range) | Peak GiB |\n|---|---|---|---|")
    for name in runs:
        speeds, leads = tokens / seconds[name], seconds[name] / seconds[ours]
        print(
            f"| {name} | {tokens.sum() / seconds[name].sum():,.0f} "
            f"({speeds.min():,.0f} to {speeds.max():,.0f}) "
            f"| {lead[name]:.2f}x ({leads.min():.2f} to {leads.max():.2f}) "
            f"| {memory[name] / 2**30:.2f} |"
        )
    if other_load > _QUIET_ENOUGH:
        print(f"Other work took {other_load:.0%} of the machine. Do not trust these figures.")

    flops = sum(each.outcomes[ours].flops for each in rounds)
    masked, possible = sum(each.masked_flops for each in rounds), seconds[ours].sum() * peak
    gap = max(float(np.abs(losses[name] / losses[ours] - 1).max()) for name in runs)
    figures = {"tokens_per_second": tokens.sum() / seconds[ours].sum()}
    _, default, tuned, with_allocator, *_ = CONTENDERS
    if tuned in runs:
        figures |= {
            "vs_trl_tuned": lead[tuned],
            "memory_vs_trl_tuned": memory[ours] / memory[tuned],
        }
    if runs.keys() == CONTENDERS.keys():
        figures |= {
            "vs_trl_default": lead[default],
            "vs_trl_tuned_with_allocator": lead[with_allocator],
            "vs_fastest_trl": min(lead[name] for name in runs if name != ours),
            "memory_vs_trl_default": memory[ours] / memory[default],
        }
    figures |= {
        "mfu": (flops - masked) / possible,
        "mfu_with_masked_attention": flops / possible,
        "other_load": other_load,
    }
    rounded = {key: round(float(value), 3) for key, value in figures.items()}
    print(json.dumps(rounded | {"loss_gap": float(f"{gap:.2g}"), "losses_agree": gap < tolerance}))
    if not gap < tolerance:
        sys.exit(f"The losses differ by up to {gap:.2%}, so the contenders did different work.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--data", required=True, help="chats, in any shape that Fournée reads")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add("--random-weights", action="store_true", help="need only a config, or a model type")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--max-length", type=int, default=1024)
    add("--batch-size", type=int, help="by default 8 on a CPU and 64 on a GPU")
    add("--steps", type=int, help="timed steps in a round; by default 1 on a CPU and 6 on a GPU")
    add("--rounds", type=int, help="each has other samples; by default 3")
    add("--lora", action="store_true", help="every contender trains the same adapter")
    add("--short", action="store_true", help="only against tuned TRL, and by default one round")
    add("--ablate", action="store_true", help="compare with Fournée less one optimisation")
    return parser.parse_args()


if __name__ == "__main__":
    try:
        main()
    except FourneeError as error:
        sys.exit(str(error))
