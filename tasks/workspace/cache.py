"""Outputs are hard links into DVC's cache, so writing over one changes its cached copy too.

DVC trusts a cached file while it is read-only, which does not stop root. It would "restore" the
damage, and the model would go on to be tested and published.
"""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)


def discard_overwritten(root: Path) -> None:
    """Delete the cached files that no longer hold what they did. DVC then runs their stage."""
    for path in (root / ".dvc/cache/files/md5").glob("??/" + "?" * 30):
        with suppress(FileNotFoundError):  # another run may be doing the same
            status = path.stat()
            # Caching a file links and protects it, so only a later write makes these two equal.
            if status.st_mtime_ns != status.st_ctime_ns:
                continue
            if _md5(path) == path.parent.name + path.name:
                with suppress(PermissionError):
                    path.chmod(status.st_mode)  # sets the times apart: it is not read again
            else:
                log.warning("An output was written over in place, so it will be made again.")
                path.unlink()


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
