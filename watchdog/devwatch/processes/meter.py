"""Where a job's memory is and how much it holds, found out off the loop and one measurement at a time."""

import os
import re
import sys
import time
from pathlib import Path

import anyio

from devwatch.processes.tree import Tree
from devwatch.sources import cgroup
from devwatch.sources.job import Measurement, TreeMemory, measure
from devwatch.sources.kernel_files import read_optional
from devwatch.sources.shm import Shm, find_shm
from devwatch.threads import off_loop


class Meter:
    def __init__(self, tree: Tree, memory: TreeMemory, *, is_trusted: bool) -> None:
        self.levels: tuple[cgroup.Level, ...] = ()
        self.shm: Shm | None = None
        # Of the last measurement:
        self.taken_at = float("-inf")
        self.pids: frozenset[int] = frozenset()
        self.cost = 0.0  # seconds of CPU
        self._tree, self._memory, self._is_trusted = tree, memory, is_trusted
        self._under_way: anyio.Event | None = None
        self._pinned: tuple[Shm, int] | None = None
        self._closed = False

    @property
    def is_busy(self) -> bool:
        return self._under_way is not None

    def shm_growth(self) -> int:
        """Of /dev/shm since the last measurement, by anyone."""
        then, now = self._memory.measurement.shm.used, self.shm.read() if self.shm else None
        return 0 if then is None or now is None or now.used is None else now.used - then

    async def measure(self) -> bool:
        """Takes a fresh measurement, and finds the job's cgroup and shm again. False if one was under way."""
        if self._under_way is not None:
            await self._under_way.wait()
            return False
        self._under_way = anyio.Event()
        try:
            pids = self.pids = frozenset(self._tree.members)
            sizes = self._memory.by_process
            heaviest = max(pids & sizes.keys(), key=sizes.__getitem__, default=self._tree.root.pid)
            self.levels, self.shm, measurement, self.cost = await off_loop(lambda: self._look(pids, heaviest))
            self._memory.adopt(measurement)
            self.taken_at = time.monotonic()
        finally:
            self._under_way.set()
            self._under_way = None
        return True

    def close(self) -> None:
        """A pinned /dev/shm would outlive its container, with all that is in it."""
        pinned, self._pinned, self._closed = self._pinned, None, True
        if pinned:
            os.close(pinned[1])

    def _look(
        self, pids: frozenset[int], heaviest: int
    ) -> tuple[tuple[cgroup.Level, ...], Shm | None, Measurement, float]:
        began = time.thread_time()
        levels = cgroup.levels_of(heaviest) or self.levels
        shm = self._find_shm(heaviest)
        return levels, shm, measure(pids, shm, self._memory.measurement), time.thread_time() - began

    def _find_shm(self, pid: int) -> Shm | None:
        shm, own = find_shm(Path(f"/proc/{pid}/root")) or self.shm, find_shm()
        if shm is None or (own and own.device == shm.device):
            return own  # this path outlives the process
        if self._is_trusted or sys.platform != "linux":
            return shm
        pinned = self._pinned = self._pinned or _pin_shm(pid)
        if self._closed:  # while this thread was looking
            self.close()
        return pinned[0] if pinned else None


def _pin_shm(pid: int) -> tuple[Shm, int] | None:
    """Another user's own /dev/shm, as in a container, with a descriptor that the caller closes. Can block.

    That user can mount anything there at any time, and a filesystem of their making could hang the sampling loop.
    So the folder is opened once, shown to be a tmpfs, and from then on read through the descriptor.
    """
    try:
        descriptor = os.open(f"/proc/{pid}/root/dev/shm", os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    mount = re.search(rb"mnt_id:\s*(\d+)", read_optional(f"/proc/self/fdinfo/{descriptor}"))
    # mountinfo escapes the spaces in names, so the separator before the type cannot be forged.
    if mount and re.search(rb"(?m)^%b .*? - tmpfs " % mount[1], read_optional(f"/proc/{pid}/mountinfo")):
        return Shm(f"/proc/self/fd/{descriptor}", os.fstat(descriptor).st_dev), descriptor
    os.close(descriptor)
    return None
