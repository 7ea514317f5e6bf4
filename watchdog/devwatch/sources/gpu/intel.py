"""Intel GPUs and their tiles, through Level Zero Sysman. Only a probe imports this."""

from ctypes import c_void_p
from dataclasses import replace
from pathlib import Path
from uuid import UUID

from devwatch.model import Reading
from devwatch.sources.gpu import drm
from devwatch.sources.gpu.level_zero import INTEGRATED, ON_DEVICE, MemoryState, Sysman
from devwatch.sources.host import Host

_NO_MODULE = "Level Zero lists no memory on this device; update Intel's compute runtime"
_USE_IS_HIDDEN = "the driver hides the memory in use; run devwatch as root or with CAP_PERFMON"


class Driver:
    def __init__(self, root: Path) -> None:
        self._host = Host(root)
        self._clients = drm.Clients(root)
        self._sysman = Sysman()
        self._devices: list[c_void_p] = self._sysman.devices()  # fixed when Sysman starts

    def count(self) -> int:
        return len(self._devices)

    def read(self, index: int) -> list[Reading]:
        handle = self._devices[index]
        uuid, name, flags = self._sysman.identity(handle)
        address = self._sysman.pci_address(handle)
        card = Reading(f"xpu:{index}", str(UUID(bytes=uuid)) if any(uuid) else address, name=name)
        if flags & INTEGRATED:
            processes = self._clients.memory(address, "system", "gtt", "system0")
            return [replace(self._host.shared_with(card), processes=processes)]
        tiles: dict[int, list[MemoryState]] = {}
        for module, state in self._sysman.memory_modules(handle):
            if module.location == ON_DEVICE and state.size:
                tiles.setdefault(module.tile if module.on_tile else 0, []).append(state)
        readings = [
            self._measure(card if len(tiles) == 1 else _tile_of(card, tile), states, address, tile)
            for tile, states in sorted(tiles.items())
        ]
        return readings or [replace(card, reason=_NO_MODULE)]

    def _measure(self, device: Reading, states: list[MemoryState], address: str, tile: int) -> Reading:
        total, free = sum(state.size for state in states), sum(state.free for state in states)
        processes = self._clients.memory(address, f"vram{tile}", f"local{tile}")  # xe's name, i915's
        if free >= total:  # what the kernel tells a caller who lacks CAP_PERFMON
            return replace(device, total=total, processes=processes, reason=_USE_IS_HIDDEN)
        return replace(device, total=total, free=free, processes=processes)


def _tile_of(card: Reading, tile: int) -> Reading:
    return replace(card, source=f"{card.source}.{tile}", pool=f"{card.pool}/{tile}")
