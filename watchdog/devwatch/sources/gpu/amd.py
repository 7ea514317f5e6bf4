"""AMD GPUs, partitions and APUs, from sysfs.

KFD, the compute driver, lists devices in ROCm's order and is the only source of a partition's size and
of its memory per process. Each device's DRM card has the memory in use. Either KFD or DRM may be missing.
"""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from devwatch.model import Reading
from devwatch.sources.gpu import drm
from devwatch.sources.gpu.backends import KFD
from devwatch.sources.host import Host
from devwatch.sources.kernel_files import field, read_optional

LARGEST_CARVE_OUT = 1 << 30  # no discrete card that ROCm runs on has so little memory
_VRAM_HEAPS = (1, 2)  # the public and the private frame buffer
_PARTITION_BITS = 0b111  # KFD puts a partition's number where the PCI function would be


@dataclass(frozen=True, slots=True)
class _Device:
    card: Path
    pci_address: str
    unique_id: str
    kfd_id: int | None = None
    kfd_size: int | None = None
    kfd_used: Path | None = None  # only AMD's packaged driver has it, and it covers the whole card
    partition: int | None = None

    @property
    def pool(self) -> str:
        card = f"GPU-{self.unique_id}" if self.unique_id.strip("0") else self.pci_address
        return card if self.partition is None else f"{card}/{self.partition}"


class Driver:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._host = Host(root)
        self._clients = drm.Clients(root)
        self._devices: list[_Device] = []

    def count(self) -> int:
        has_kfd = (self._root / KFD / "topology/nodes").is_dir()
        self._devices = _unmark_whole_cards(self._kfd_devices()) if has_kfd else self._drm_devices()
        return len(self._devices)

    def read(self, index: int) -> list[Reading]:
        device = self._devices[index]
        name = _text(device.card / "product_name") or None
        reading = Reading(f"rocm:{index}", device.pool, name=name)
        if device.partition is not None:
            return [self._read_partition(device, reading)]
        vram, gtt = (_number(device.card / f"mem_info_{heap}_total") for heap in ("vram", "gtt"))
        if gtt and _computes_in_gtt(vram or 0, gtt, device.kfd_size or 0):
            return [self._read_apu(device, reading, gtt)]
        used = _number(device.card / "mem_info_vram_used")
        if used is None and device.kfd_used:
            used = _number(device.kfd_used)
        reading = replace(reading, processes=self._processes(device, "vram"))
        return [_measured(reading, vram or device.kfd_size, used, device.card / "mem_info_vram_used")]

    def _read_partition(self, device: _Device, reading: Reading) -> Reading:
        processes = self._kfd_processes(device)
        used = None if processes is None else sum(processes.values())
        reading = replace(reading, processes=processes)
        reading = _measured(reading, device.kfd_size, used, self._root / KFD / "proc")
        return self._within_host(reading) if self._has_no_vram(device) else reading

    def _read_apu(self, device: _Device, reading: Reading, gtt: int) -> Reading:
        used = device.card / "mem_info_gtt_used"
        reading = replace(reading, processes=self._processes(device, "vram", "gtt"))
        return self._within_host(_measured(reading, gtt, _number(used), used))

    def _within_host(self, reading: Reading) -> Reading:
        """GTT is only a cap on how much of the host's memory the GPU may take."""
        host_free = self._host.read().free
        free = reading.free if reading.free is None or host_free is None else min(reading.free, host_free)
        return replace(reading, free=free, shares_host=True)

    def _has_no_vram(self, device: _Device) -> bool:
        """True for an MI300A. It reads the card's first partition, since only that has the card's sysfs files."""
        card = next(other.card for other in self._devices if other.pci_address == device.pci_address)
        return bool(_number(card / "mem_info_gtt_total")) and not _number(card / "mem_info_vram_total")

    def _processes(self, device: _Device, *regions: str) -> dict[int, int] | None:
        known = self._kfd_processes(device)
        return self._clients.memory(device.pci_address, *regions) if known is None else known

    def _kfd_processes(self, device: _Device) -> dict[int, int] | None:
        folder = self._root / KFD / "proc"
        if device.kfd_id is None or not folder.is_dir():
            return None
        sizes = {pid: _number(folder / f"{pid}/vram_{device.kfd_id}") for pid in drm.numbers_in(folder)}
        return {pid: size for pid, size in sizes.items() if size}

    def _kfd_devices(self) -> list[_Device]:
        nodes, devices = self._root / KFD / "topology/nodes", []
        for node in (nodes / str(number) for number in drm.numbers_in(nodes)):
            properties = read_optional(node / "properties")  # unreadable where a cgroup denies the device
            if not field(properties, "simd_count"):
                continue
            render_node = f"renderD{field(properties, 'drm_render_minor')}"
            domain, location = field(properties, "domain") or 0, field(properties, "location_id") or 0
            size, used = _vram_bank(node)
            device = _Device(
                card=self._root / "sys/class/drm" / render_node / "device",
                pci_address=f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 0x1F:02x}.0",
                unique_id=f"{field(properties, 'unique_id') or 0:016x}",
                kfd_id=_number(node / "gpu_id"),
                kfd_size=size,
                kfd_used=used,
                partition=location & _PARTITION_BITS,
            )
            devices.append(device)
        return devices

    def _drm_devices(self) -> list[_Device]:
        return [
            _Device(card, drm.uevent(card).get("PCI_SLOT_NAME", card.parent.name), _text(card / "unique_id"))
            for card in drm.cards(self._root, "amdgpu")
        ]


def _unmark_whole_cards(devices: list[_Device]) -> list[_Device]:
    """Sets `partition` to None for each device that is a whole card."""
    nodes_on = Counter(device.pci_address for device in devices)
    return [
        device
        if nodes_on[device.pci_address] > 1 or _is_part_of_card(device)
        else replace(device, partition=None)
        for device in devices
    ]


def _is_part_of_card(device: _Device) -> bool:
    """Recognises a partition that a container sees alone. Only a card's first partition has its sysfs files."""
    mode = _text(device.card / "current_compute_partition")
    if mode:
        return mode.endswith("PX") and mode != "SPX"
    return bool(device.partition) and _number(device.card / "mem_info_vram_total") is None


def _computes_in_gtt(vram: int, gtt: int, kfd_size: int) -> bool:
    """Whether this is an APU that allocates from the host. KFD then reports more than the VRAM's size."""
    return vram < gtt and (vram <= LARGEST_CARVE_OUT or kfd_size > vram)


def _vram_bank(node: Path) -> tuple[int | None, Path | None]:
    """The node's memory, and the file that may say how much of it is used."""
    banks = [node / f"mem_banks/{number}" for number in drm.numbers_in(node / "mem_banks")]
    described = ((bank, read_optional(bank / "properties")) for bank in banks)
    sizes = {
        bank: field(properties, "size_in_bytes") or 0
        for bank, properties in described
        if field(properties, "heap_type") in _VRAM_HEAPS
    }
    return (sum(sizes.values()), next(iter(sizes)) / "used_memory") if sizes else (None, None)


def _measured(reading: Reading, total: int | None, used: int | None, origin: Path) -> Reading:
    if not total or used is None:
        reason = f"cannot read {origin}; look for a GPU reset in dmesg, or mount the host's /sys"
        return replace(reading, total=total or None, reason=reason)
    return replace(reading, total=total, free=max(0, total - used))


def _text(path: Path) -> str:
    return read_optional(path).decode(errors="replace").strip()


def _number(path: Path) -> int | None:
    return int(text) if (text := _text(path)).isdecimal() else None
