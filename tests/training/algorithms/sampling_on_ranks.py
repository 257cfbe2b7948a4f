"""Run under torchrun by test_sampling_engine.py: trains each case, and saves the result."""

import os
import sys
from pathlib import Path

from tests.rewarded import prompts_in, train

_SHORT = {"steps": 3, "validation": {"every": 3}}
CASES = {
    "grpo-ddp": ("ddp", _SHORT | {"rewards": ["rewards.py:sometimes"], "batch_size": 1}),
    "grpo-full": ("full", _SHORT | {"rewards": ["rewards.py:letters"], "grpo": {"kl_weight": 1}}),
    "distill-full": ("full", _SHORT | {"teacher": "teacher"}),
}

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    prompts = prompts_in(Path.cwd())
    for name, (strategy, settings) in CASES.items():
        trainer = train(prompts, held_out=prompts, hardware={"strategy": strategy}, **settings)
        trainer.save(name)
        if trainer.leads:
            trainer.history.write(Path(name, "history.json"))
