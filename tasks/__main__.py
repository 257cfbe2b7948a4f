"""`python -m fournee.tasks STAGE NAME`: the command that the flow, or DVC, runs for each stage."""

import gc
import os
import signal
import sys

from ..training.system.allocator import restart_without_thread_cache
from .stopping import leave_workers_group, stop_when_orphaned
from .warm import WITHOUT_TORCH, run_in_fork
from .workspace.table import FLOW_VARIABLE


def run(arguments: list[str]) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports needs no traceback
    is_rank = "RANK" in os.environ
    if not is_rank:
        leave_workers_group()
        stop_when_orphaned(int(os.environ.get(FLOW_VARIABLE) or os.getppid()))
    if arguments and arguments[0] not in WITHOUT_TORCH:
        if not is_rank and (status := run_in_fork(arguments)) is not None:
            return status
        restart_without_thread_cache()
    from .runner import main

    status = main(arguments)
    gc.freeze()  # spares the interpreter a last collection
    return status


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
