"""Reads the RAM that the kernel draws on, and what it and its subprocesses hold."""

import os
import time

import psutil

from devwatch.model import Job, Reading, Sample
from devwatch.sources import cgroup, job
from devwatch.sources.host import Host

DUTY = 1 / 50  # the share of a core for finding subprocesses, and again for measuring them


class KernelMemory:
    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.children: list[psutil.Process] = []
        self.tree = job.TreeMemory()
        self._host, self._levels = Host(), cgroup.levels_of()
        self._measure_at = 0.0

    def sample(self) -> Sample:
        host = self._host.read()
        tightest = cgroup.tightest(level.read(self._host.swap_free) for level in self._levels)
        readings = [host, tightest] if tightest else [host]
        held, limit = self.held(), self.limit
        if limit and held is not None:
            readings.append(Reading("job", "job", limit, max(0, limit - held), max(0, held - limit)))
        kernel = Job("kernel", "kernel", os.getpid(), 0.0, {reading.pool: held for reading in readings})
        return Sample(time.monotonic(), tuple(readings), (kernel,))

    def held(self) -> int | None:
        return self.tree.estimate(_pids(self.children))

    def follow_children(self, *, exactly: bool = False) -> float:
        """Finds the subprocesses and now and then measures them, which is slow. Returns the seconds to rest."""
        began = time.thread_time()
        children = psutil.Process().children(recursive=True) if _may_have_children() else []
        found = time.thread_time()
        if children and (time.monotonic() >= self._measure_at or (exactly and children != self.children)):
            self.tree.adopt(job.measure(_pids(children), None, self.tree.measurement))
            self._measure_at = time.monotonic() + (time.thread_time() - found) / DUTY
        self.children = children
        return (found - began) / DUTY


def _pids(children: list[psutil.Process]) -> list[int]:
    return [os.getpid(), *(child.pid for child in children)]


def _may_have_children() -> bool:
    """One call that reaps nothing, where psutil would read every process on the machine."""
    try:
        if hasattr(os, "waitid"):  # macOS has it from Python 3.13
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
