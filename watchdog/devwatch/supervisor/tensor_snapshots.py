"""When to ask a job's agents for a snapshot of their tensors: only after a save, so never in a healthy job."""

import contextlib
import time
from collections.abc import Callable, Hashable

import anyio
import msgspec
from anyio.abc import TaskGroup

from devwatch.incidents.entries import Entry, TensorSnapshot, TensorSnapshotEntry
from devwatch.ipc.peers import Peer
from devwatch.processes.job import LiveJob
from devwatch.supervisor.monitor import Monitor

GAPS = (0.1, 0.5, 5.0, 50.0)  # the job may have a second left, or a day
SAFE_POINT_SECONDS = 5.0
BEFORE_STOP_SECONDS = 1.0  # a job that has saved waits 3 s for its SIGTERM


class TensorSnapshots:
    def __init__(self, tasks: TaskGroup, monitor: Monitor, note: Callable[[Hashable, Entry], None]) -> None:
        self._tasks, self._monitor, self._note = tasks, monitor, note
        self._following: set[LiveJob] = set()

    async def after_save(self, job: LiveJob, *, stopping: bool) -> None:
        if not job.agents or job.dry_run or self._monitor.config.dry_run:
            return
        if stopping:
            with anyio.move_on_after(BEFORE_STOP_SECONDS):
                await self._take(job, timeout=0)  # no safe point will come, so the listener takes it
        elif job in self._following:
            self._tasks.start_soon(self._take, job, SAFE_POINT_SECONDS)
        else:
            self._following.add(job)
            self._tasks.start_soon(self._take_several, job)

    async def _take_several(self, job: LiveJob) -> None:
        for gap in GAPS:
            await anyio.sleep(gap)
            if not (job.state.writing or job.ending):
                await self._take(job, SAFE_POINT_SECONDS)
        self._following.remove(job)

    async def _take(self, job: LiveJob, timeout: float) -> None:
        agents = [peer for peer in job.agents if peer.hello.role == "agent"]
        async with anyio.create_task_group() as tasks:
            for peer in [peer for peer in agents if peer.steps] or agents:
                tasks.start_soon(self._ask, job, peer, timeout)

    async def _ask(self, job: LiveJob, peer: Peer, timeout: float) -> None:
        result = await peer.request("census", timeout)
        if result.outcome == "done":
            with contextlib.suppress(ValueError, RecursionError):
                census = msgspec.json.decode(result.detail or "", type=TensorSnapshot)
                self._note(
                    ("census", job.id, peer.pid),
                    TensorSnapshotEntry(time.monotonic(), job.id, peer.pid, census),
                )
