"""What a killed DVC leaves behind and then trips over: half-written files and dead locks."""

import json
import logging
from pathlib import Path

import psutil

log = logging.getLogger(__name__)


def clear_debris(root: Path) -> bool:
    """Returns whether there was any."""
    from dvc.lock import make_lock

    with make_lock(str(root / ".dvc" / "tmp" / "lock"), wait=True):
        return _set_aside_broken_lockfile(root) | _release_dead_claims(root / ".dvc/tmp/rwlock")


def _set_aside_broken_lockfile(root: Path) -> bool:
    from dvc.exceptions import DvcException
    from dvc.schema import COMPILED_LOCKFILE_SCHEMA
    from dvc.utils import strictyaml

    path = root / "dvc.lock"
    try:
        if path.exists():
            strictyaml.load(str(path), COMPILED_LOCKFILE_SCHEMA)
        return False
    except DvcException:
        path.replace(root / ".dvc" / "tmp" / "dvc.lock.broken")
        log.warning("dvc.lock was damaged, and is being rebuilt from DVC's cache.")
        return True


def _release_dead_claims(path: Path) -> bool:
    """DVC forgives a claim whose process id is gone, but not a zombie's or one used again."""
    try:
        claims, written = json.loads(path.read_bytes()), path.stat().st_mtime
    except FileNotFoundError:
        return False
    except ValueError:
        path.unlink()
        return True
    writers, readers = claims.get("write", {}), claims.get("read", {})
    holders = [*writers.values(), *(claim for several in readers.values() for claim in several)]
    dead = [claim for claim in holders if not _is_alive(claim["pid"], written)]
    if dead:
        writers = {file: claim for file, claim in writers.items() if claim not in dead}
        readers = {file: [c for c in several if c not in dead] for file, several in readers.items()}
        path.write_text(json.dumps({"write": writers, "read": readers}))
    return bool(dead)


def _is_alive(pid: int, claimed_at: float) -> bool:
    try:
        process = psutil.Process(pid)
        # The system knows when a process began only to within a second.
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < claimed_at + 2
    except psutil.Error:
        return False
