"""Train, export, reload and sample a tiny model of every causal family in transformers.

    python -m benchmarks.model_families [FAMILY ...] [--multimodal] [--results FOLDER]

Each family is trained in full and with LoRA, in a forked process. `--multimodal` takes the families
that transformers lists only as multimodal. `--results` keeps each outcome, and a later run repeats
only those that failed. Exits with 1 if one is wrong or ends in a traceback.
"""

import argparse
import json
import logging
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from .families.trial import Outcome, Trials

_trials: Trials  # each fork inherits it


def _outcome(family: str) -> Outcome:
    try:
        return _trials.run(family)
    except Exception:
        return Outcome(family, "crashed", traceback.format_exc(limit=-2))


def _in_a_fork(family: str) -> Outcome:
    with ProcessPoolExecutor(1, get_context("fork")) as fork:
        try:
            return fork.submit(_outcome, family).result()
        except BrokenProcessPool:
            return Outcome(family, "crashed", "Its process died.")


def _kept_or_new(family: str, results: Path) -> Outcome:
    file = results / f"{family}.json"
    kept = Outcome(**json.loads(file.read_text())) if file.exists() else None
    if kept and kept.verdict in ("right", "refused"):
        return kept
    outcome = _in_a_fork(family)
    file.write_text(json.dumps(asdict(outcome)))
    return outcome


def main() -> int:
    global _trials
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--multimodal", action="store_true")
    parser.add_argument("--results", type=Path)
    options = parser.parse_args()
    causal = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    listed = set(MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES) - causal if options.multimodal else causal

    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        results = (options.results or Path(folder)) / transformers.__version__
        results.mkdir(parents=True, exist_ok=True)
        _trials = Trials(Path(folder))
        _trials.run("llama")  # pays for the imports that happen on first use
        for family in options.families or sorted(listed):
            outcomes.append(outcome := _kept_or_new(family, results))
            paths = ", ".join("fast" if fast else "padded" for fast in outcome.fast_path)
            print(f"{family:28} {outcome.verdict:10} {paths:15}{outcome.reason}", flush=True)

    counts = Counter(outcome.verdict for outcome in outcomes)
    fast = sum(outcome.fast_path == [True, True] for outcome in outcomes)
    print(f"transformers {transformers.__version__}: {dict(counts)}; {fast} on the fast path")
    return int(counts["wrong"] + counts["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
