"""The container's first process: python entrypoint.py COMMAND...

A container ends, and all in it is killed, the moment its first process does. Prefect's commands
exit while a stage is still saving, so this one stays until every process has ended.
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress

import psutil

LONGEST_SAVE_SECONDS = 1800  # a process that ignores the stop must not hold the GPUs for good
_PR_SET_CHILD_SUBREAPER = 36


def tell_children(number: int, _frame: object = None) -> None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            child.send_signal(number)


def main(command: list[str]) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # adopt orphans, also under `--init`
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, tell_children)
    first = os.posix_spawnp(command[0], command, os.environ, setsigdef=[signal.SIGPIPE])
    while (ended := os.wait())[0] != first:
        continue
    code = os.waitstatus_to_exitcode(ended[1])
    status = code if code >= 0 else 128 - code

    signal.signal(signal.SIGALRM, lambda *_: sys.exit(status))
    signal.alarm(LONGEST_SAVE_SECONDS)
    tell_children(signal.SIGTERM)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
