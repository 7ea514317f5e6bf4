"""Keeps the list of jobs, their processes and their measurements fresh, beside the sampling loop."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Sequence

import anyio

from devwatch.config.schema import Selector
from devwatch.ipc.peers import Peer
from devwatch.ipc.server import PeerHandler
from devwatch.model import Emit
from devwatch.processes.job import LiveJob
from devwatch.processes.table import ProcessTable

SHORTEST_GAP, LONGEST_GAP = 0.1, 1.0
# The share of one core, and of the jobs' time, that measuring may take.
CALM_DUTY, NEAR_LIMIT_DUTY, HURRIED_DUTY = 0.002, 0.01, 0.1
UNMEASURED_SHARE = 1 / 50  # of a job's limit, by which /dev/shm may grow before it is asked whose that is


class JobRegistry(PeerHandler):
    whole_machine: bool  # whether pools that no job draws on are watched too

    def __init__(self, emit: Emit) -> None:
        self.jobs: dict[str, LiveJob] = {}
        self.changed = asyncio.Event()  # set when a sample is due at once
        self.emit = emit
        self._table = ProcessTable()
        self._hurried = False
        self._scan_requested = asyncio.Event()

    @abstractmethod
    async def _scan(self) -> None: ...

    def select(self, selectors: Sequence[Selector]) -> None:
        """Takes up a new config's [[job]] tables. Only the daemon selects."""

    def job_with(self, pid: object) -> LiveJob | None:
        return next((job for job in self.jobs.values() if pid == job.pid or pid in job.tree.members), None)

    def on_disconnect(self, peer: Peer) -> None:
        for job in self.jobs.values():
            for peers in (job.agents, job.inspectors):
                if peer in peers:
                    peers.remove(peer)

    def hurry(self, *, hurried: bool) -> None:
        """While a pool is falling, who is taking it must be known quickly."""
        if hurried and not self._hurried:
            self.request_scan()
        self._hurried = hurried

    def request_scan(self) -> None:
        self._scan_requested.set()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                began = time.thread_time()
                await self._scan()
                for job in self.jobs.values():
                    if self._is_due(job):
                        tasks.start_soon(job.meter.measure)  # apart, so that one stuck job holds up no other
                shortest = min(LONGEST_GAP, max(SHORTEST_GAP, (time.thread_time() - began) / HURRIED_DUTY))
                with anyio.move_on_after(shortest if self._hurried else LONGEST_GAP):
                    await self._scan_requested.wait()
                self._scan_requested.clear()

    def _is_due(self, job: LiveJob) -> bool:
        if job.meter.is_busy:
            return False
        if self._hurried or _may_be_filling_shm(job) or job.meter.pids != job.tree.members.keys():
            duty = HURRIED_DUTY
        else:
            # Only a measurement shows workers copying shared pages. Their summed RSS is the most that can come of it.
            resident = sum(holding.total for holding in job.memory.measurement.resident.values())
            duty = NEAR_LIMIT_DUTY if job.limit and resident > job.limit / 2 else CALM_DUTY
        return time.monotonic() - job.meter.taken_at >= job.meter.cost * len(self.jobs) / duty


def _may_be_filling_shm(job: LiveJob) -> bool:
    """Only a measurement counts that against its limit. One that fell between two batches saw no growth."""
    if not job.limit:
        return False
    return job.memory.measurement.shm.is_growing or job.meter.shm_growth() > job.limit * UNMEASURED_SHARE
