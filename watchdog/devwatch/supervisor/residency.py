"""Keeps the supervisor's pages in RAM. In a shortage the kernel drops or swaps them just when they are needed."""

import ctypes
import sys

_MCL_CURRENT, _MCL_ONFAULT = 1, 4


def lock_pages() -> None:
    """Only pages that are touched, so it costs no memory. Without CAP_IPC_LOCK the kernel declines."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mlockall(_MCL_CURRENT | _MCL_ONFAULT)
