"""Processes for the parts, so that a crash, a hang or a corrupt CUDA context ends only one."""

import faulthandler
import logging
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context, parent_process
from threading import Thread
from typing import Any, TypeVar

from transformers.utils import logging as transformers_logging

T = TypeVar("T")

TIMEOUT_SECONDS = 1200


def new_processes(count: int = 1) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, get_context("spawn"), initializer=_start_worker)


def call_in(process: ProcessPoolExecutor, function: Callable[..., T], *arguments: Any) -> T:
    """Raises BrokenExecutor if it crashes or hangs. The process has then printed its stack."""
    return process.submit(_watched, TIMEOUT_SECONDS, function, *arguments).result()


def _watched(seconds: float, function: Callable[..., T], *arguments: Any) -> T:
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _end_with_parent() -> None:
    """Exit with the parent, or a killed self-test would leave a worker on the GPU."""
    if parent := parent_process():
        parent.join()
        os._exit(1)


def _start_worker() -> None:
    Thread(target=_end_with_parent, daemon=True).start()
    os.dup2(2, 1)  # nothing may mix with the JSON
    faulthandler.enable()
    logging.getLogger(__name__.rpartition(".selftest")[0]).setLevel(logging.WARNING)
    transformers_logging.disable_progress_bar()
