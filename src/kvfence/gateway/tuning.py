"""Settings of the interpreter and the allocator that suit a worker process."""

import ctypes
import gc
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_process() -> None:
    # glibc hands a freed body's pages back at once, and the next body faults each one in again.
    with suppress(AttributeError, OSError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 8 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)
    # After each system call, the loop waits this long for a thread that is sizing a prompt.
    sys.setswitchinterval(0.0005)
    gc.freeze()  # what start-up made need not be traced again
