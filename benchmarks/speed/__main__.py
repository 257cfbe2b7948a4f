"""`python -m speed CONTENDER FOLDER`: one contender's round, in a process of its own."""

import sys
from pathlib import Path

from fournee.training.system.allocator import restart_without_thread_cache

_WITH_GLIBCS_DEFAULTS = ("TRL, defaults", "TRL, tuned", "no allocator settings")

name, folder = sys.argv[1], Path(sys.argv[2])
if name not in _WITH_GLIBCS_DEFAULTS:
    restart_without_thread_cache()  # as the train stage does

from .contenders import ABLATIONS, CONTENDERS  # noqa: E402
from .workload import Workload  # noqa: E402

outcome = (CONTENDERS | ABLATIONS)[name](Workload.read(folder / "workload.json"), folder)
outcome.write(folder / "outcome.json")
