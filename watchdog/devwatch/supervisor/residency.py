"""Keeps the daemon's pages in RAM. In a shortage the kernel drops program code first, and reading it back is slow."""

import ctypes
import sys

_MCL_CURRENT, _MCL_ONFAULT = 1, 4


def lock_pages() -> None:
    """Only pages that are touched, so it costs no memory. Without CAP_IPC_LOCK the kernel declines."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mlockall(_MCL_CURRENT | _MCL_ONFAULT)
