"""Tuning the memory of a process that is ours."""

import atexit
import ctypes
import gc
import platform

KEPT_BYTES = 1 << 30
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # glibc's numbers for these settings.


def tune_process() -> None:
    """It holds for the whole process, so only the commands call it.

    torch and MONAI make a million objects that live to the end. Python would take seconds to look for garbage among
    them, while it imports them and again when it exits.
    """
    reuse_freed_memory()
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def reuse_freed_memory() -> None:
    """Stop glibc from handing every large tensor back to the system, only to fault it in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        # With one arena, what one thread frees can serve another.
        for setting, value in ((_MMAP_THRESHOLD, KEPT_BYTES), (_TRIM_THRESHOLD, KEPT_BYTES), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(setting, value)
