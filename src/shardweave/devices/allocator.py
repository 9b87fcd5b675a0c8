"""What glibc does with the memory of freed CPU tensors. Other C libraries are left alone."""

import ctypes
import functools
import mmap
import os
import platform

LARGEST_KEPT = 32 * 2**20  # Larger blocks are mapped on their own, and unmapped when freed.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # The numbers of these options of `mallopt`.


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_pages() -> None:
    """Reuse large blocks, as CUDA's allocator does, and do not fault them in every step."""
    if (libc := _glibc()) and not any(name.startswith("MALLOC_") for name in os.environ):
        libc.mallopt(_MMAP_THRESHOLD, LARGEST_KEPT)
        libc.mallopt(_TRIM_THRESHOLD, 2**30)


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    """A block above `LARGEST_KEPT` is faulted in at each use. This makes the faults far fewer."""
    if libc := _glibc():
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped)
        libc.madvise(start, length, mmap.MADV_HUGEPAGE)


def return_freed_pages() -> None:
    """Release the kept blocks, which an allocation above `LARGEST_KEPT` cannot reuse."""
    if libc := _glibc():
        libc.malloc_trim(0)
