"""Gives the real, CPU-only torch some pretend GPUs, and records each call that would reach a driver."""

import contextlib
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tests.support import GiB


@dataclass
class Gpu:
    total: int = 80 * GiB
    free: int = 60 * GiB
    allocated: int = 0
    reserved: int = 0
    retries: int = 0
    capability: tuple = (9, 0)
    uuid: str = "00000000-0000-4000-8000-000000000000"


class Runtime:
    """Stands in for torch.cuda or torch.xpu."""

    def __init__(self, gpus):
        self.gpus = gpus
        self.calls = []
        self.current = 0
        self.is_capturing = False

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def device_count(self):
        return len(self.gpus)

    def current_device(self):
        return self.current

    def memory_reserved(self, index):
        return self.gpus[index].reserved

    def memory_stats_as_nested_dict(self, index):
        gpu = self.gpus[index]
        return {
            "allocated_bytes": {"all": {"current": gpu.allocated}},
            "reserved_bytes": {"all": {"current": gpu.reserved}},
            "num_alloc_retries": gpu.retries,
        }

    def is_current_stream_capturing(self):
        self.calls.append(("is_capturing", self.current))
        return self.is_capturing

    def get_device_capability(self, index):
        return self.gpus[index].capability

    def get_device_properties(self, index):
        self.calls.append(("properties", index))
        return SimpleNamespace(
            name="Stand-in GPU", total_memory=self.gpus[index].total, uuid=self.gpus[index].uuid
        )

    def mem_get_info(self, index):
        self.calls.append(("mem_get_info", index))
        return self.gpus[index].free, self.gpus[index].total

    def synchronize(self, index=None):
        self.calls.append(("synchronize", self.current if index is None else index))

    def empty_cache(self):
        """As in torch, one call empties every device's cache."""
        self.calls.append(("empty_cache", self.current))
        for gpu in self.gpus:
            gpu.free += gpu.reserved - gpu.allocated
            gpu.reserved = gpu.allocated

    @contextlib.contextmanager
    def device(self, index):
        previous, self.current = self.current, index
        yield
        self.current = previous


def install(system, *gpus, patch=setattr):
    """`system` is cuda, rocm or xpu. In a test's own process, pass monkeypatch.setattr."""
    runtime = Runtime(gpus)
    for name in vars(Runtime):
        if not name.startswith("_"):
            patch(torch.xpu if system == "xpu" else torch.cuda, name, getattr(runtime, name))
    patch(torch.accelerator, "empty_host_cache", lambda: None)
    patch(torch.cuda, "host_memory_stats", dict)
    patch(torch.version, "hip", "6.4" if system == "rocm" else None)
    return runtime


def install_mps(gpu, patch=setattr):
    runtime = Runtime([gpu])
    patch(torch.backends.mps, "is_available", lambda: True)
    patch(torch.mps, "synchronize", runtime.synchronize)
    patch(torch.mps, "empty_cache", runtime.empty_cache)
    patch(
        torch.mps, "current_allocated_memory", lambda: runtime.calls.append(("counter", 0)) or gpu.allocated
    )
    patch(torch.mps, "driver_allocated_memory", lambda: runtime.calls.append(("counter", 0)) or gpu.reserved)
    return runtime
