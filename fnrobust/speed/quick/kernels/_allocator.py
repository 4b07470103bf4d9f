"""Asking glibc's allocator to keep freed memory for the next pass.

By default it returns the top of the heap to the system once a few dozen megabytes there are free.
That happens after most backward passes, and the next pass then faults the same pages in again,
which costs a ResNet's step several percent.
"""

import ctypes
import os
import platform

# The numbers of two parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_KEPT_BYTES = 2**30
_LARGEST_HEAP_BLOCK = 2**25  # Where glibc's own threshold ends up. Larger blocks are mapped.
_USERS_SETTINGS = "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"


def keep_freed_memory() -> None:
    """Let the process keep up to 1 GiB that it has freed, unless the user has tuned malloc."""
    tuned = any(name in os.environ for name in _USERS_SETTINGS)
    if tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # Setting either stops glibc from raising the other as it goes, so both are set.
    if libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK):
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
