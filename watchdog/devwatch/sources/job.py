"""What a process tree holds.

Only memory that the kernel cannot drop counts: anonymous and shared memory, not mapped files. Summed RSS
would count forked workers' shared pages again and again, and miss workers that dirty them, so the truth is
PSS. But PSS walks every page and can stall its target. `measure` does that, off the loop and now and then;
in between, `estimate` adds each process's change in RSS, which is cheap and never blocks.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import psutil

from devwatch.sources import kernel_files
from devwatch.sources.kernel_files import read_optional
from devwatch.sources.shm import Shm

_SHM_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) ...s \S+ \S+ (\d+) +/dev/shm/", re.MULTILINE)
_WRITE_TOLERANCE, _WRITE_SLACK = 1.25, 1 << 16


@dataclass(frozen=True, slots=True)
class Measurement:
    shares: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # by PID: its share, and its RSS then
    shared_memory: int = 0  # the part of the shares that is shmem
    shm_held: int = 0  # files in /dev/shm that the tree has open or mapped
    shm_left: int = 0  # files that it wrote there and closed
    shm_used: int | None = None  # by anyone
    written: int = 0  # by the tree, to anything but a disk

    @property
    def shm(self) -> int:
        return self.shm_held + self.shm_left


class TreeMemory:
    def __init__(self) -> None:
        self.measurement = Measurement()
        self.by_process: dict[int, int] = {}
        self._newcomers: dict[int, int] = {}  # RSS at first sight, all of which may be the parent's

    def adopt(self, measurement: Measurement) -> None:
        self.measurement, self._newcomers = measurement, {}

    def estimate(self, pids: Collection[int]) -> int | None:
        resident = {pid: size for pid in pids if (size := resident_bytes(pid)) is not None}
        if len(resident) == 1:
            self.by_process = resident  # with nobody to share with, RSS is exact
        else:
            self.by_process = {pid: self._share(pid, size) for pid, size in resident.items()}
        if not resident:
            return None
        unmapped_files = max(0, self.measurement.shm - self.measurement.shared_memory)
        return sum(self.by_process.values()) + unmapped_files

    def _share(self, pid: int, resident: int) -> int:
        share, then = self.measurement.shares.get(pid) or (0, self._newcomers.setdefault(pid, resident))
        return max(0, share + resident - then)


def resident_bytes(pid: int) -> int | None:
    """None for a process that is gone or going."""
    if sys.platform != "linux":
        try:
            return int(psutil.Process(pid).memory_info().rss)
        except psutil.Error:
            return None
    status = read_optional(f"/proc/{pid}/status")
    anonymous = kernel_files.field(status, "RssAnon")
    return None if anonymous is None else anonymous + (kernel_files.field(status, "RssShmem") or 0)


def measure(pids: Collection[int], shm: Shm | None, earlier: Measurement) -> Measurement:
    """Can block for as long as the processes hold their memory-map locks."""
    found = {pid: share for pid in pids if (share := _measure_process(pid, alone=len(pids) == 1))}
    # A process that left in mid-pass has handed its share of the common pages to those read after it.
    found = {pid: share for pid, share in found.items() if resident_bytes(pid) is not None}
    measurement = Measurement(
        {pid: (share, resident) for pid, (share, _, resident) in found.items()},
        sum(shared for _, shared, _ in found.values()),
    )
    return _with_shm(measurement, earlier, shm) if shm else measurement


def open_shm_files(pid: int, device: int) -> dict[int, int]:
    """Bytes by inode."""
    files = {}
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                # The name comes first, since a stat on a dead network mount would hang.
                is_shm = os.readlink(descriptor).startswith("/dev/shm/")  # noqa: PTH115
                if is_shm and (stat := descriptor.stat()).st_dev == device:
                    files[stat.st_ino] = stat.st_blocks * 512
    return files


def _measure_process(pid: int, *, alone: bool) -> tuple[int, int, int] | None:
    """Its share, the shmem within that, and its RSS."""
    resident = resident_bytes(pid)
    if resident is None:
        return None
    if alone or sys.platform != "linux":  # macOS spawns its workers, so they share little
        return resident, kernel_files.field(read_optional(f"/proc/{pid}/status"), "RssShmem") or 0, resident
    rollup = read_optional(f"/proc/{pid}/smaps_rollup")
    anonymous, shared = kernel_files.field(rollup, "Pss_Anon"), kernel_files.field(rollup, "Pss_Shmem") or 0
    if anonymous is None:  # before Linux 5.3, PSS is not broken down
        anonymous = min(kernel_files.field(rollup, "Pss") or 0, resident)
    return anonymous + shared, shared, resident


def _with_shm(measurement: Measurement, earlier: Measurement, shm: Shm) -> Measurement:
    """Nobody holds a closed file. It is the tree's if /dev/shm grew by just what the tree wrote meanwhile."""
    pids = measurement.shares
    written, reading = _written(pids), shm.read()
    if reading is None or reading.used is None:
        return measurement
    opened = {inode: size for pid in pids for inode, size in open_shm_files(pid, shm.device).items()}
    mapped = _mapped_shm_bytes(pids, besides=opened) if measurement.shared_memory else 0
    held = sum(opened.values()) + min(mapped, measurement.shared_memory)
    left = earlier.shm_left
    if earlier.shm_used is not None:
        grown, wrote = reading.used - earlier.shm_used, written - earlier.written
        if wrote / _WRITE_TOLERANCE - _WRITE_SLACK <= grown <= wrote * _WRITE_TOLERANCE:
            left = max(left, earlier.shm + grown - held)
    left = max(0, min(left, reading.used - held))
    return replace(measurement, shm_held=held, shm_left=left, shm_used=reading.used, written=written)


def _mapped_shm_bytes(pids: Iterable[int], besides: Collection[int]) -> int:
    sizes = {
        int(inode): int(end, 16) - int(start, 16)
        for pid in pids
        for start, end, inode in _SHM_MAPPING.findall(read_optional(f"/proc/{pid}/maps"))
    }
    return sum(size for inode, size in sizes.items() if inode not in besides)


def _written(pids: Iterable[int]) -> int:
    counters = [read_optional(f"/proc/{pid}/io") for pid in pids]
    return sum(
        (kernel_files.field(io, "wchar") or 0) - (kernel_files.field(io, "write_bytes") or 0)
        for io in counters
    )
