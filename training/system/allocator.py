"""Settings for glibc's malloc, which holds every tensor on a CPU. Elsewhere these do nothing."""

import ctypes
import os
import platform
import sys

_NO_THREAD_CACHE = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"


def keep_freed_memory() -> None:
    """Stop glibc from unmapping large freed tensors, which every step would page-fault in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def restart_without_thread_cache() -> None:
    """Small chunks in the thread cache keep freed tensors from coalescing, so the heap grows.

    The cache can only be turned off as a program starts: call this before any real work.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and "tcache_count" not in tunables:
        os.environ["GLIBC_TUNABLES"] = f"{tunables}:{_NO_THREAD_CACHE}".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
