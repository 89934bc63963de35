"""Process-wide memory settings that speed up CPU training and keep its peak memory constant."""

import ctypes
import os
import platform
import threading
import time
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # mallopt parameters, from glibc's malloc.h
_STEP_SIZE_THRESHOLD = 10**10  # parameter count times token count
_TOKEN_COUNT_THRESHOLD = 1024
_TRIM_INTERVAL_SECONDS = 30


@cache
def keep_freed_memory() -> None:
    """Make glibc's allocator reuse freed memory.

    By default it returns each large block to the system, so every step page-faults on all of them again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        threading.Thread(target=_trim_heap_periodically, args=(libc,), daemon=True).start()


def _trim_heap_periodically(libc: ctypes.CDLL) -> None:
    """Release free pages: long-lived allocations fragment the heap, so unusable blocks would accumulate."""
    while True:
        time.sleep(_TRIM_INTERVAL_SECONDS)
        libc.malloc_trim(0)


def limit_kernel_caches(parameter_count: int, token_count: int) -> None:
    """Shrink oneDNN's kernel cache if the training step is large. Call before the process's first matmul.

    oneDNN caches a 0.4 MB kernel for each of 1,024 shapes, which fragments the heap so that large blocks
    cannot be reused. Caching only one layer's kernels costs 40 to 70 ms of compilation per step, which is
    negligible only for a large step.

    Args:
        parameter_count: Number of model parameters.
        token_count: Number of target tokens in a batch.
    """
    if parameter_count * token_count > _STEP_SIZE_THRESHOLD and token_count > _TOKEN_COUNT_THRESHOLD:
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "1")  # torch's own cache in front of oneDNN's
