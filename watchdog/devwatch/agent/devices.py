"""Calls on the devices that this process already uses. None of them initialises a device."""

from __future__ import annotations

import sys
from typing import Any


def _in_use() -> list[tuple[Any, int]]:
    torch = sys.modules.get("torch")
    modules = [getattr(torch, name) for name in ("cuda", "xpu") if hasattr(torch, name)]
    return [
        (module, index)
        for module in modules
        if module.is_initialized()
        for index in range(module.device_count())
        if module.memory_reserved(index)
    ]


def any_in_use() -> bool:
    """Safe from any thread."""
    return bool(_in_use())


def figures() -> list[dict[str, Any]]:
    """The allocator's view of each device in use. Safe from any thread."""
    return [
        {
            "index": index,
            "allocated": module.memory_allocated(index),
            "reserved": module.memory_reserved(index),
        }
        for module, index in _in_use()
    ]


def capturing() -> bool:
    """Whether a graph capture is under way, which any device call of ours would break."""
    return any(getattr(module, "is_current_stream_capturing", bool)() for module, _ in _in_use())


def synchronize() -> None:
    for module, index in _in_use():
        module.synchronize(index)


def empty_cache() -> int:
    """Returns the bytes given back to the drivers."""
    freed = 0
    for module, index in _in_use():
        before = module.memory_reserved(index)
        with module.device(index):
            module.empty_cache()
        freed += before - module.memory_reserved(index)
    return freed
