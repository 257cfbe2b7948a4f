"""What Prefect's UI shows of a run: each stage's log, its progress and a summary."""

import json
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any

from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.exceptions import MissingContextError
from prefect.logging import get_run_logger

from ..tasks.workspace.bookkeeping.attempt import last_attempt
from ..tasks.workspace.layout import Layout

_LOG_LINE = re.compile(r"\S+ (INFO|WARNING|ERROR|CRITICAL) (.*)")
_TIMEOUT_SECONDS = 5  # a server that is down must not hold a run up
_SUMMARY = {
    "steps": "Steps",
    "seconds": "Seconds",
    "dollars": "Dollars",
    "tokens_per_second": "Tokens per second",
    "base_loss": "Held-out loss before",
    "loss": "Held-out loss",
    "perplexity": "Perplexity",
    "bits_per_byte": "Bits per byte",
}


@contextmanager
def relaying(layout: Layout, stage: str) -> Iterator[None]:
    """Pass on what the stage writes. It has no pipe to us, so it can outlive us and still save."""
    done = threading.Event()
    start = layout.log.stat().st_size if layout.log.exists() else 0
    relays = [
        _in_background(_relay_log, layout, start, done),
        _in_background(_relay_progress, layout, stage, done),
    ]
    try:
        yield
    finally:
        done.set()
        for relay in relays:
            relay.join(_TIMEOUT_SECONDS)


class _ToPrefect(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(MissingContextError):  # from a thread that is not part of the run
            get_run_logger().log(record.levelno, "%s", record.getMessage())


@contextmanager
def relaying_own_log() -> Iterator[None]:
    """Pass on what the flow itself says: that it waits for another run, or will try again."""
    package, handler = logging.getLogger("fournee"), _ToPrefect()
    package.addHandler(handler)
    try:
        yield
    finally:
        package.removeHandler(handler)


def publish_summary(layout: Layout) -> None:
    metrics: dict[str, Any] = {}
    for path in (layout.summary, layout.metrics):
        with suppress(OSError, ValueError):
            metrics |= json.loads(path.read_bytes())
    rows = [
        f"| {label} | {metrics[key]:,.6g} |"
        for key, label in _SUMMARY.items()
        if isinstance(metrics.get(key), int | float)
    ]
    lines = [f"# `{layout.name}`", ""]
    attempt = last_attempt(layout)
    if attempt and attempt.message:  # indented, it is code: Markdown leaves the user's text alone
        lines += [*(f"    {line}" for line in attempt.message.splitlines()), ""]
    elif rows:
        lines += ["| | |", "|---|--:|", *rows, ""]
    lines.append(f"Its files are in `outputs/{layout.name}/`.")
    key = re.sub(r"[^a-z0-9]+", "-", f"summary-{layout.name.lower()}")
    _in_background(create_markdown_artifact, "\n".join(lines), key).join(_TIMEOUT_SECONDS)


def _in_background(function: Any, *arguments: object) -> threading.Thread:
    def call() -> None:
        with suppress(Exception):
            function(*arguments)

    thread = threading.Thread(target=copy_context().run, args=(call,), daemon=True)
    thread.start()
    return thread


def _relay_log(layout: Layout, position: int, done: threading.Event) -> None:
    logger, level, finished = get_run_logger(), logging.INFO, False
    while not finished:
        finished = done.wait(0.5)
        with suppress(FileNotFoundError), layout.log.open("rb") as file:
            file.seek(position)
            whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
            position += len(whole_lines)
            for line in whole_lines.decode(errors="replace").splitlines():
                if match := _LOG_LINE.fullmatch(line):
                    level, line = logging.getLevelNamesMapping()[match[1]], match[2]
                logger.log(level, "%s", line)


def _relay_progress(layout: Layout, stage: str, done: threading.Event) -> None:
    artifact: Any = None
    shown = None
    while not done.wait(2):
        attempt = last_attempt(layout)
        snapshot = attempt.progress if attempt and attempt.stage == stage else None
        if snapshot and snapshot.total and snapshot != shown:
            percent = min(100.0, 100 * snapshot.done / snapshot.total)
            with suppress(Exception):  # the server may come back
                artifact = artifact or create_progress_artifact(percent)
                update_progress_artifact(artifact, percent, description=f"`{snapshot}`")
                shown = snapshot
    attempt = last_attempt(layout)
    if artifact and attempt and attempt.ending == "finished":
        update_progress_artifact(artifact, 100.0, description=f"{stage} has finished")
