"""A setting of the C library's allocator, for the processes that pvlight owns: a command and its workers."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the system. Faulting them in took a sixth of the time.

    This is for torch. ONNX Runtime keeps its own memory.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**29)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**26)
