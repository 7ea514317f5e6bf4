"""The machine's RAM."""

from __future__ import annotations

import re
import sys
from dataclasses import replace
from pathlib import Path

from devwatch.model import Reading
from devwatch.sources import kernel_files
from devwatch.sources.kernel_files import ROOT, field, read, read_optional, required_field

_ARC_FIELD = re.compile(rb"^(size|c_min) +\d+ +(\d{1,20})$", re.MULTILINE)


class Host:
    def __init__(self, root: Path = ROOT) -> None:
        self._meminfo = str(root / "proc/meminfo")
        self._pressure = str(root / "proc/pressure/memory")
        self._arcstats = str(root / "proc/spl/kstat/zfs/arcstats")
        self._is_mac = sys.platform == "darwin" and root == ROOT
        self.swap_free = 0  # as of the last reading; it bounds what a cgroup can swap
        self.shmem: int | None = None  # likewise; it bounds what a job can have added

    def read(self) -> Reading:
        if self._is_mac:
            from devwatch.sources import mach  # Linux is spared ctypes

            return mach.read_host()
        try:
            meminfo = read(self._meminfo)
            total, free = required_field(meminfo, "MemTotal"), required_field(meminfo, "MemAvailable")
        except (OSError, ValueError) as error:
            return Reading("host", "host", reason=f"cannot read {self._meminfo}: {error}")
        self.swap_free = field(meminfo, "SwapFree") or 0
        self.shmem = field(meminfo, "Shmem")
        arc, pressure = self._shrinkable_arc(), kernel_files.pressure(read_optional(self._pressure))
        # MemAvailable already counts slab. A page in the swap cache takes both RAM and swap, and can give up one.
        swap = self.swap_free + (field(meminfo, "SwapCached") or 0)
        return Reading("host", "host", total, free, reclaimable=swap + arc, pressure=pressure)

    def shared_with(self, device: Reading) -> Reading:
        """`device`, with the host's figures: its memory is the same RAM."""
        host = self.read()
        return replace(
            device,
            total=host.total,
            free=host.free,
            reclaimable=host.reclaimable,
            shares_host=True,
            reason=host.reason,
        )

    def _shrinkable_arc(self) -> int:
        arc = dict(_ARC_FIELD.findall(read_optional(self._arcstats)))
        return max(0, int(arc.get(b"size", 0)) - int(arc.get(b"c_min", 0)))
