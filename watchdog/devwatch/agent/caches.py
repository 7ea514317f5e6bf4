"""The in-job halves of the `synchronize` and `empty_cache` actions."""

from __future__ import annotations

from devwatch.agent import devices, heap
from devwatch.model import Result

_NO_SAFE_POINT = "the job reached no safe point; call devwatch.safe_point() where it may be interrupted"


def release(generation: int = 2) -> int:
    """Returns the bytes freed. Only for the job's thread, outside a graph capture."""
    host = heap.release(generation=generation)  # first: collected tensors return to the device's cache
    return devices.empty_cache() + (host or 0)


def synchronize() -> Result:
    devices.synchronize()
    return Result("done")


def empty_cache(*, hurry: bool) -> Result:
    """A full collection takes a while, and copies the pages that forked workers share."""
    return Result("done", freed_bytes=release(generation=1 if hurry or heap.shares_pages() else 2))


def synchronize_while_idle() -> Result:
    return Result("timed_out", _NO_SAFE_POINT) if devices.any_in_use() else Result("done", "no device in use")


def empty_cache_while_idle() -> Result:
    freed = heap.release(generation=None)
    if devices.any_in_use():
        return Result("timed_out", _NO_SAFE_POINT, freed)
    return Result("done", "the job reached no safe point, so only its heap was trimmed", freed)
