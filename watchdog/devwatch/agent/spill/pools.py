"""A process's pools. Its devices share the RAM that the supervisor grants it."""

from __future__ import annotations

import os
import queue
from collections.abc import Callable

from devwatch.agent import devices
from devwatch.agent.spill import obstacles
from devwatch.agent.spill.pool import CANARY, MIB, Pool, SpillError
from devwatch.model import Emit

GRANT_SECONDS = 30.0  # for the supervisor's answer
LEAST_POOL_BYTES = 12 * MIB  # torch makes no segment under 10 MiB for large tensors


class Pools:
    def __init__(self, size: int, emit: Emit) -> None:
        self.all: list[Pool] = []
        self.grants: queue.SimpleQueue[int] = queue.SimpleQueue()  # from the listener's thread
        # These differ once a tensor has been put in any pool. Comparing them calls no Python function.
        self.canaries: list[memoryview] = []
        self.intact: list[bytes] = []
        self._size, self._emit = size, emit
        self._devices: set[int] = set()
        self._granted: int | None = None

    @property
    def has_devices(self) -> bool:
        return bool(self._devices)

    def new_devices(self) -> set[int]:
        """It is safe from any thread."""
        return devices.cuda_in_use() - self._devices

    def cover(self, new: set[int]) -> None:
        """Pools that are empty are made again, so that the new devices get an equal share."""
        self._devices |= new
        if obstacle := next(filter(None, map(obstacles.on_device, new)), None):
            raise SpillError(obstacle)
        if self._granted is None:
            self._granted = self._ask_supervisor()
        if not self._granted:
            return  # the supervisor has said why
        self.all = [pool for pool in self.all if not pool.close()]
        self._publish()
        uncovered = sorted(self._devices - {pool.device for pool in self.all})
        share = (self._granted - sum(pool.size for pool in self.all)) // len(uncovered)
        for device in uncovered:
            if share < LEAST_POOL_BYTES:
                detail = f"cuda:{device} has no spill: too little is left by the process's other GPUs"
                self._emit("spill_unavailable", "warning", detail=detail)
                continue
            devices.spill_bytes[device] = share, share  # pinning takes a while, and the listener reports on
            try:
                self.all.append(Pool(device, share))
            finally:
                self._publish()
            self._emit("spill_ready", bytes=self.all[-1].size, device=f"cuda:{device}")

    def touched(self) -> list[Pool]:
        return [pool for pool in self.all if pool.is_touched()]

    def changed(self) -> list[Pool]:
        """Those that a tensor has entered or left. One that leaves makes room that has no canary."""
        return [pool for pool in self.all if pool.is_touched() or pool.occupants() != pool.watched_occupants]

    def hold_large_tensors(self) -> bool:
        return any(not block.is_small for pool in self.all for block in pool.watched_occupants)

    def apply(self, change: Callable[[Pool], None], pools: list[Pool]) -> None:
        for pool in pools:
            change(pool)
        self._publish()

    def _ask_supervisor(self) -> int:
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        self._emit("spill_requested", "debug", bytes=self._size, ranks=int(ranks) if ranks.isdecimal() else 1)
        try:
            return self.grants.get(timeout=GRANT_SECONDS)
        except queue.Empty:
            raise SpillError("devwatch did not answer whether there is room in RAM") from None

    def _publish(self) -> None:
        canaries = [canary for pool in self.all for canary in pool.canaries]
        self.canaries, self.intact = canaries, [CANARY] * len(canaries)
        devices.spill_bytes = {
            pool.device: (pool.size, sum(block.size for block in pool.watched_occupants)) for pool in self.all
        }
