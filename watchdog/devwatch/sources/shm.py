"""/dev/shm, through which loader workers pass batches. When it is full they die of "Bus error"."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from devwatch.model import Reading
from devwatch.sources.kernel_files import ROOT


@dataclass(frozen=True, slots=True)
class Shm:
    folder: str
    device: int  # tells one container's /dev/shm from another's

    @property
    def pool(self) -> str:
        return f"shm:{os.major(self.device)}:{os.minor(self.device)}"

    def read(self) -> Reading | None:
        """None for a tmpfs that was mounted with no size."""
        try:
            stats = os.statvfs(self.folder)
        except OSError as error:
            return Reading("shm", self.pool, reason=f"cannot read {self.folder}: {error}")
        total, free = stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize
        return Reading("shm", self.pool, total, free) if total else None


def find_shm(root: Path = ROOT) -> Shm | None:
    """The /dev/shm under `root`, which for a job is /proc/PID/root."""
    folder = root / "dev/shm"
    try:
        # Under another root, an absolute link would lead back into ours.
        return None if folder.is_symlink() and root != ROOT else Shm(str(folder), folder.stat().st_dev)
    except OSError:
        return None
