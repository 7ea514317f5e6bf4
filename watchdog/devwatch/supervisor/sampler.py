"""Takes one sample: every pool that a job draws on, and what each job holds of it. Nothing here blocks."""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from devwatch.jobs.live import LiveJob
from devwatch.model import Job, Reading, Sample
from devwatch.sources import cgroup, visibility
from devwatch.sources.host import Host
from devwatch.sources.shm import Shm, find_shm
from devwatch.supervisor.devices import Devices

# The share of one core that may go on reading the jobs' processes. It binds only when there are hundreds.
CALM_DUTY, HURRIED_DUTY = 0.005, 0.2


class Sampler:
    def __init__(self, devices: Devices, fractions: Mapping[str, float], *, whole_machine: bool) -> None:
        """With `whole_machine`, our own cgroup and shm and every device are read too, job or no job."""
        self._host = Host()
        self._devices = devices
        self._fractions = fractions
        self._whole_machine = whole_machine
        self._own_levels = cgroup.levels_of() if whole_machine else ()
        self._own_shm = find_shm() if whole_machine else None
        self._held: dict[str, int | None] = {}
        self._estimated_at = self._estimating_cost = 0.0

    def sample(self, jobs: Collection[LiveJob], *, hurried: bool) -> Sample:
        now = time.monotonic()
        if not jobs and not self._whole_machine:
            return Sample(now, ())
        self._estimate(jobs, now, HURRIED_DUTY if hurried else CALM_DUTY)
        host = self._host.read()
        chains = {job.levels for job in jobs} | {self._own_levels}
        levels = {level: level.read(self._host.swap_free) for level in set().union(*chains)}
        cgroups = {r.pool: r for chain in chains if (r := cgroup.tightest(map(levels.__getitem__, chain)))}
        mounts = {shm.pool: shm for shm in (*(job.shm for job in jobs), self._own_shm) if shm}
        devices = self._devices.readings()

        cached: Counter[str] = Counter()
        views = tuple(self._view(job, cgroups.keys(), devices, cached) for job in jobs)
        if not self._whole_machine:
            devices = [device for device in devices if any(device.pool in view.use for view in views)]
        readings = (
            host,
            *cgroups.values(),
            *filter(None, map(Shm.read, mounts.values())),
            *(self._against_limit(job, job.limit) for job in jobs if job.limit),
            *(replace(d, cached=cached[d.pool]) if cached[d.pool] else d for d in devices),
        )
        return Sample(now, readings, views, self._fractions)

    def expire_estimates(self) -> None:
        self._estimated_at = 0.0

    def _estimate(self, jobs: Collection[LiveJob], now: float, duty: float) -> None:
        everyone = now - self._estimated_at >= self._estimating_cost / duty
        began = time.thread_time()
        self._held = {
            job.id: job.memory.estimate(job.tree.members)
            if everyone or job.limit or job.id not in self._held
            else self._held[job.id]
            for job in jobs
        }
        if everyone:
            self._estimated_at, self._estimating_cost = now, time.thread_time() - began

    def _against_limit(self, job: LiveJob, limit: int) -> Reading:
        held = self._held[job.id]
        if held is None:
            return Reading("job", _own_pool(job), limit, reason="the job's processes cannot be read")
        return Reading("job", _own_pool(job), limit, max(0, limit - held), overdraft=max(0, held - limit))

    def _view(
        self, job: LiveJob, cgroups: Collection[str], devices: list[Reading], cached: Counter[str]
    ) -> Job:
        held = self._held[job.id]
        use = {"host": held} | {level.path: held for level in job.levels if level.path in cgroups}
        if job.shm:
            use[job.shm.pool] = job.memory.measurement.shm
        if job.limit:
            use[_own_pool(job)] = held
        reserved: Counter[str] = Counter()
        if devices:
            for figure in (figure for peer in job.agents for figure in peer.state.devices):
                sizes = figure.get("reserved"), figure.get("allocated")
                device = visibility.match(figure, devices, job.environ)
                if device and isinstance(sizes[0], int) and isinstance(sizes[1], int):
                    reserved[device.pool] += max(0, sizes[0])
                    cached[device.pool] += max(0, sizes[0] - sizes[1])
            seen = {device.pool for device in visibility.visible(devices, job.environ)} | reserved.keys()
            use |= {d.pool: _device_use(job, d, reserved, held) for d in devices if d.pool in seen}
        stepping = any(peer.steps for peer in job.agents)
        return Job(
            job.id, job.name, job.pid, job.started, use, reserved, job.fractions, job.save_seconds, stepping
        )


def _own_pool(job: LiveJob) -> str:
    return f"job:{job.pid}"


def _device_use(job: LiveJob, device: Reading, reserved: Mapping[str, int], held: int | None) -> int | None:
    """The driver's PIDs may be another namespace's, and torch does not count the context, so the larger stands."""
    if device.processes is None:
        return reserved.get(device.pool, held if device.shares_host else None)
    listed = sum(device.processes.get(pid) or 0 for pid in job.tree.members)
    return max(listed, reserved.get(device.pool, 0))
