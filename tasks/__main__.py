"""`python -m fournee.tasks STAGE NAME`: the command that DVC runs for each stage."""

import gc
import signal
import sys

from ..training.allocator import restart_without_thread_cache

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports needs no traceback
    if sys.argv[1:2] in (["dry_run"], ["train"]):
        restart_without_thread_cache()
    from .runner import main

    code = main(sys.argv[1:])
    gc.freeze()  # spares the interpreter a last collection
    sys.exit(code)
