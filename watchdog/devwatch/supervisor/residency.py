"""Keeps the supervisor's pages in RAM. In a shortage the kernel drops or swaps them just when they are needed."""

import ctypes
import resource
import sys

import psutil

_MCL_CURRENT, _MCL_FUTURE, _MCL_ONFAULT = 1, 2, 4


def lock_pages() -> None:
    """Only pages that are touched, so it costs no memory. Without CAP_IPC_LOCK the kernel usually declines."""
    if sys.platform == "linux":
        # With future pages locked, an allocation past the limit fails. Past it now, the call needs the capability.
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        cannot_run_out = limit == resource.RLIM_INFINITY or limit < psutil.Process().memory_info().rss
        ctypes.CDLL(None).mlockall(_MCL_CURRENT | _MCL_ONFAULT | (_MCL_FUTURE if cannot_run_out else 0))
