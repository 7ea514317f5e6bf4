"""Who is whose parent. A scan lists the PIDs and reads only those that are new or were orphaned."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

import anyio
import psutil

_READS_PER_TURN = 50  # a first scan of thousands must not hold up sampling


class ProcessTable:
    def __init__(self) -> None:
        self.parents: dict[int, int] = {}
        self.first_seen: dict[int, float] = {}
        self._children: defaultdict[int, set[int]] = defaultdict(set)
        self._scanning = anyio.Lock(fast_acquire=True)

    async def scan(self) -> None:
        async with self._scanning:
            present, orphans = set(psutil.pids()), set()
            for pid in self.parents.keys() - present:
                self._unlink(pid)
                del self.first_seen[pid]
                orphans |= self._children.pop(pid, set())
            for count, pid in enumerate((present - self.parents.keys()) | (orphans & present), 1):
                self.reread(pid)
                if count % _READS_PER_TURN == 0:
                    await anyio.lowlevel.checkpoint()

    def reread(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(pid).ppid()
            self._unlink(pid)
            self.parents[pid] = parent
            self._children[parent].add(pid)
            self.first_seen.setdefault(pid, time.monotonic())

    def children(self, pid: int) -> set[int]:
        return set(self._children.get(pid, ()))

    def ancestors(self, pid: int) -> Iterator[int]:
        """Nearest first."""
        seen = {pid}
        while (pid := self.parents.get(pid, 0)) and pid not in seen:
            seen.add(pid)
            yield pid

    def _unlink(self, pid: int) -> None:
        parent = self.parents.pop(pid, -1)
        if parent in self._children:
            self._children[parent].discard(pid)
            if not self._children[parent]:
                del self._children[parent]
