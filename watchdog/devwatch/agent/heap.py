"""Giving the process's freed host memory back to the kernel."""

from __future__ import annotations

import ctypes
import gc
import sys

from devwatch.sources.kernel_files import field, read_optional


def release(*, collect: bool) -> int | None:
    """Trims the heap and returns the bytes that this freed, where the system tells.

    A trim is safe from any thread. A collection runs finalizers, so it belongs on the job's own.
    """
    before = _anonymous_bytes()
    if collect:
        gc.collect()
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        relieve = libc.malloc_zone_pressure_relief
        relieve.restype = ctypes.c_size_t
        return int(relieve(None, ctypes.c_size_t(0)))
    if hasattr(libc, "malloc_trim"):  # musl has none, and returns memory by itself
        libc.malloc_trim(0)
    after = _anonymous_bytes()
    return None if before is None or after is None else max(0, before - after)


def _anonymous_bytes() -> int | None:
    return field(read_optional("/proc/self/status"), "RssAnon")
