"""Allocator tuning for commands that run a model on the CPU."""

import ctypes
import platform

# Parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4

MMAP_THRESHOLD_BYTES = 250_000_000
"""Larger blocks still use mmap: they fragment the heap, which would then grow at every step."""


def tune_allocator() -> None:
    """Keep freed memory in the heap. By default glibc unmaps large tensors, so every step page-faults again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if not libc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES):  # Older glibc versions accept at most 32 MB.
        libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
