"""Calls on the devices that this process already uses. None of them opens a CUDA or XPU context.

`any_in_use` and `figures` only read counters, and are safe from any thread. The rest belong on the job's.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import Counter
from typing import Any

from devwatch.sources.gpu.visibility import variables_in

OBSERVE_SECONDS = 1.0

# What only the job's thread may ask, kept for the listener.
_uuids: dict[tuple[str, int], str | None] = {}
_mps_counters: dict[str, Any] = {}
_observe_at = 0.0
# By CUDA device: the RAM of `--spill` that torch counts as reserved, and as allocated.
spill_bytes: dict[int, tuple[int, int]] = {}
# torch counts no retry when it spills. We do, so that a daemon asks the job's neighbours for their caches.
spills: Counter[int] = Counter()


def any_in_use() -> bool:
    return bool(_mps_counters or _in_use())


def figures(*, ever: bool = False) -> list[dict[str, Any]]:
    """The allocator's view of each device that is in use, or that ever was."""
    environ = variables_in(os.environ)
    found = [
        {
            "kind": kind,
            "index": index,
            "uuid": _uuids.get((kind, index)),
            "environ": environ,
            **_counters(module, index),
        }
        for kind, module, index in _in_use("peak" if ever else "reserved")
    ]
    if _mps_counters:
        found.append({"kind": "mps", "index": 0, "uuid": None, "environ": environ, **_mps_counters})
    return found


def observe(optimizer: Any) -> None:
    """After a step, notes what the listener may not ask for: each device's UUID, and MPS's counters."""
    global _observe_at
    if time.monotonic() < _observe_at:
        return
    _observe_at = time.monotonic() + OBSERVE_SECONDS
    with contextlib.suppress(Exception):  # a fault of ours never reaches the job
        if capturing():
            return
        for kind, module, index in _in_use():
            if (kind, index) not in _uuids:
                _uuids[kind, index] = _uuid(kind, module.get_device_properties(index))
        # Nothing else tells that MPS is in use without starting Metal.
        if any(tensor.is_mps for group in optimizer.param_groups for tensor in group["params"][:1]):
            _read_mps_counters()


def capturing() -> bool:
    """Whether this thread is capturing a graph, which any device call of ours would break."""
    return any(getattr(module, "is_current_stream_capturing", bool)() for _, module in initialised())


def synchronize() -> None:
    for _, module, index in _in_use():
        module.synchronize(index)
    if mps := _available_mps():
        mps.synchronize()


def empty_cache() -> int:
    """Returns the bytes given back to the drivers."""
    in_use = _in_use()

    def reserved() -> int:  # summed, because one call may empty every device's cache
        return sum(_counters(module, index)["reserved"] for _, module, index in in_use)

    before = reserved()
    for _, module, index in in_use:
        with module.device(index):
            module.empty_cache()
    return max(0, before - reserved()) + _empty_mps_cache()


def empty_pinned_cache() -> int:
    """torch caches page-locked RAM apart from the devices' memory. Returns the bytes given back."""
    for _, module, index in _in_use()[:1]:
        torch = sys.modules["torch"]
        empty = getattr(getattr(torch, "accelerator", None), "empty_host_cache", None)
        if empty := empty or getattr(torch._C, "_host_emptyCache", None):
            before = _pinned_bytes(module)
            with module.device(index):  # the driver's call opens a context on the current device
                empty()
            return max(0, before - _pinned_bytes(module))
    return 0


def allocated() -> dict[tuple[Any, int], int]:
    """The bytes in live tensors, by each device's torch module and index."""
    return {(module, index): _counters(module, index)["allocated"] for _, module, index in _in_use()}


def initialised() -> list[tuple[str, Any]]:
    """The kind and the torch module of each GPU runtime that has started. torch may be half imported."""
    is_rocm = getattr(sys.modules.get("torch.version"), "hip", None)
    modules = {"rocm" if is_rocm else "cuda": "torch.cuda", "xpu": "torch.xpu"}
    return [
        (kind, sys.modules[name])
        for kind, name in modules.items()
        if getattr(sys.modules.get(name), "is_initialized", bool)()
    ]


def cuda_in_use() -> set[int]:
    """The indexes of the NVIDIA GPUs on which torch holds memory."""
    return {index for kind, _, index in _in_use() if kind == "cuda"}


def _in_use(counter: str = "reserved") -> list[tuple[str, Any, int]]:
    """Only devices that hold memory: a call on any other would open a context there."""
    return [
        (kind, module, index)
        for kind, module in initialised()
        for index in range(module.device_count())
        if _counters(module, index).get(counter)
    ]


def _counters(module: Any, index: int) -> dict[str, Any]:
    try:
        stats = module.memory_stats_as_nested_dict(index)
    except (RuntimeError, AttributeError):  # a pluggable allocator keeps none, nor did XPU before torch 2.5
        return {"reserved": 0}
    spill_reserved, spill_allocated = spill_bytes.get(index, (0, 0))
    retries = stats.get("num_alloc_retries")
    reserved = max(0, stats["reserved_bytes"]["all"]["current"] - spill_reserved)
    return {
        "allocated": max(0, min(reserved, stats["allocated_bytes"]["all"]["current"] - spill_allocated)),
        "reserved": reserved,
        "retries": None if retries is None else retries + spills[index],
        "peak": max(0, stats["reserved_bytes"]["all"].get("peak", 0) - spill_reserved),
        "errors": stats.get("num_ooms", 0),
    }


def _pinned_bytes(module: Any) -> int:
    stats: dict[str, int] = getattr(module, "host_memory_stats", dict)()
    return stats.get("reserved_bytes.current", stats.get("allocated_bytes.current", 0))  # it was renamed


def _uuid(kind: str, properties: Any) -> str | None:
    if not hasattr(properties, "uuid"):
        return None
    if kind == "rocm":  # HIP's 16 bytes are the card's id as text
        return bytes.fromhex(str(properties.uuid).replace("-", "")).decode("latin-1")
    return str(properties.uuid)


def _available_mps() -> Any:
    """torch cannot say whether MPS has started, so on a Mac a request always goes to it."""
    backend = sys.modules.get("torch.backends.mps")
    return sys.modules["torch.mps"] if backend and backend.is_available() else None


def _empty_mps_cache() -> int:
    if not (mps := _available_mps()):
        return 0
    before = mps.driver_allocated_memory()
    mps.empty_cache()
    if _mps_counters:
        _read_mps_counters()
    return max(0, int(before - mps.driver_allocated_memory()))


def _read_mps_counters() -> None:
    mps = sys.modules["torch.mps"]
    allocated, reserved = mps.current_allocated_memory(), mps.driver_allocated_memory()
    _mps_counters.update(allocated=allocated, reserved=reserved, retries=None)


os.register_at_fork(after_in_child=_mps_counters.clear)
