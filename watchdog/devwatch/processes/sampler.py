"""Takes one sample: every pool that a job draws on, and what each job holds of it. Nothing here blocks."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from devwatch.model import Job, Reading, Sample, Spare
from devwatch.processes.allocator_stats import NO_STATS, AllocatorStats, device_use, stats_of
from devwatch.processes.job import RAM, LiveJob
from devwatch.sources import cgroup
from devwatch.sources.host import Host
from devwatch.sources.shm import find_shm

# The share of one core that may go on reading the jobs' processes. It binds only when there are hundreds.
CALM_DUTY, HURRIED_DUTY = 0.003, 0.2
# Assumed, not timed: after one read that stalled in reclaim, the next would be put off for seconds.
SECONDS_PER_PROCESS = 30e-6


class Sampler:
    def __init__(
        self,
        read_devices: Callable[[], list[Reading]],
        fractions: Mapping[str, float],
        *,
        whole_machine: bool,
    ) -> None:
        """With `whole_machine`, our own cgroup and shm and every device are read too, job or no job."""
        self._host = Host()
        self._read_devices = read_devices
        self._fractions = fractions
        self._whole_machine = whole_machine
        self._own_levels = cgroup.levels_of() if whole_machine else ()
        self._own_shm = find_shm() if whole_machine else None
        self._held: dict[str, int | None] = {}
        self._stats: dict[str, AllocatorStats] = {}
        self._estimated_at = 0.0

    def sample(self, jobs: Collection[LiveJob], *, hurried: bool, afresh: bool = False) -> Sample:
        now = time.monotonic()
        if not jobs and not self._whole_machine:
            return Sample(now, ())
        host = self._host.read()
        self._estimate(jobs, now, math.inf if afresh else HURRIED_DUTY if hurried else CALM_DUTY)
        cgroups = self._read_cgroups(jobs)
        devices = self._read_devices()

        if devices:
            self._stats = {job.id: stats_of(job, devices, self._stats.get(job.id, NO_STATS)) for job in jobs}
        views = tuple(self._view(job, cgroups.keys(), devices) for job in jobs)
        if not self._whole_machine:
            devices = [device for device in devices if any(device.pool in view.use for view in views)]
        readings = (
            host,
            *cgroups.values(),
            *self._read_shm(jobs),
            *(_against_limit(job, job.limit, self._held[job.id]) for job in jobs if job.limit),
            *(_with_caches(device, views) for device in devices),
        )
        return Sample(now, readings, views, self._fractions)

    def _read_shm(self, jobs: Collection[LiveJob]) -> list[Reading]:
        mounts = {shm.device: shm for shm in (*(job.meter.shm for job in jobs), self._own_shm) if shm}
        return [reading for shm in mounts.values() if (reading := shm.read())]

    def _read_cgroups(self, jobs: Collection[LiveJob]) -> dict[str, Reading]:
        """The tightest level above each job, by path."""
        chains = {job.meter.levels for job in jobs} | {self._own_levels}
        levels = {level: level.read(self._host.swap_free) for level in set().union(*chains)}
        return {r.pool: r for chain in chains if (r := cgroup.tightest(map(levels.get, chain)))}

    def _estimate(self, jobs: Collection[LiveJob], now: float, duty: float) -> None:
        cost = sum(len(job.tree.members) for job in jobs) * SECONDS_PER_PROCESS
        everyone = now - self._estimated_at >= cost / duty
        self._held = {
            job.id: job.memory.estimate(job.tree.members, self._host.shmem)
            if everyone or job.limit or job.id not in self._held
            else self._held[job.id]
            for job in jobs
        }
        if everyone:
            self._estimated_at = now

    def _view(self, job: LiveJob, cgroups: Collection[str], devices: list[Reading]) -> Job:
        held = self._held[job.id]
        use = {"host": held} | {level.path: held for level in job.meter.levels if level.path in cgroups}
        if job.meter.shm:
            use[job.meter.shm.pool] = job.memory.in_shm
        if job.limit:
            use[_own_pool(job)] = held
        stats = self._stats.get(job.id, NO_STATS)
        use |= {d.pool: device_use(job, d, stats, held) for d in devices if d.pool in stats.pools}
        job.note_ram()
        for device in devices:
            listed = device.processes or {}
            if job.tree.members.keys().isdisjoint(listed):  # in a container, the driver's PIDs are the host's
                listed = stats.by_process.get(device.pool, listed)
            if listed and device.pool in use:
                job.note_sizes(device.pool, {pid: listed.get(pid) or 0 for pid in job.tree.members})
        swapping = job.wrapper.state if job.wrapper else job  # the daemon takes its `exec`'s word
        return Job(
            job.id,
            job.name,
            job.pid,
            job.started,
            use,
            stats.reserved,
            job.fractions,
            job.save_seconds,
            stepping=job.steps > 0,
            owner=job.uid,
            selector=job.selector.name if job.selector else None,
            priority=job.selector.priority if job.selector else 0,
            protected=job.protected,
            cached=stats.cached,
            failed_allocations=stats.failed_allocations,
            caught_errors=stats.caught_errors,
            leaked=stats.leaked,
            peer_shares=job.peer_shares,
            peer_shares_of_minute=job.peer_shares_of_minute,
            worker_restarts=job.worker_restarts,
            spares=_spares(job, use, devices),
            can_swap=swapping.can_swap,
            swapped=swapping.swapped,
            code=job.memory.code,
        )


def _spares(job: LiveJob, pools: Collection[str], devices: list[Reading]) -> dict[str, Spare]:
    if not (job.has_replaceable_workers and job.may_signal):
        return {}
    own = {device.pool for device in devices if not device.shares_host}
    keys = {pool: pool if pool in own else RAM for pool in pools}
    spares = {key: job.servers.spare(key) for key in set(keys.values())}
    return {pool: spare for pool, key in keys.items() if (spare := spares[key])}


def _against_limit(job: LiveJob, limit: int, held: int | None) -> Reading:
    reading = Reading("job", _own_pool(job), limit, name=job.selector.name if job.selector else None)
    if held is None:
        return replace(reading, reason="the job's processes cannot be read")
    held -= sum(peer.save_overhead for peer in job.agents)  # that memory is devwatch's doing
    if job.selector:  # it was found running, and may only have opened a data set that another put in RAM
        held -= job.memory.shared_when_found
    return replace(reading, free=max(0, limit - max(0, held)), overdraft=max(0, held - limit))


def _own_pool(job: LiveJob) -> str:
    return f"job:{job.pid}"


def _with_caches(device: Reading, jobs: Collection[Job]) -> Reading:
    """The forecast counts caches as free. No job's cache is larger than all that it is seen to hold."""
    pool = device.pool
    cached = sum(min(job.cached[pool], job.use[pool] or 0) for job in jobs if pool in job.cached)
    return replace(device, cached=cached) if cached else device
