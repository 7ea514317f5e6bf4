"""The evidence on one try: which pool and which moment are in question, and what led up to that moment."""

import itertools
import math
import signal
from collections import Counter, defaultdict
from functools import cached_property
from typing import Literal

from devwatch.incidents.diagnosis import device_memory, signs
from devwatch.incidents.diagnosis.growth import Point, Rise, rise_if_any
from devwatch.incidents.diagnosis.job_history import JobHistory
from devwatch.incidents.record.entries import EventEntry, SampleEntry, TreeEntry
from devwatch.incidents.record.reading import Events, Record
from devwatch.model import Reading

# What carried a job that had no other memory trouble, as the event that tells of it.
Remedy = Literal["swapped", "workers_restarted", "spilled", "cycles_collected"]
_GPU_REMEDIES: tuple[Remedy, ...] = ("spilled", "cycles_collected")
_PRECAUTIONS = ("log", "synchronize", "empty_cache", "checkpoint", "notify")
LEAST_SAMPLES = 3  # for a part of the run to be judged without the rest
# A process that has less than the first size, and so soon the second, was a fork that had yet to be measured.
UNMEASURED_BYTES, FORK_BYTES, MEASURING_SECONDS = 1 << 20, 16 << 20, 2.0


class Evidence(JobHistory):
    def __init__(self, record: Record, job: str | None = None, pool: str | None = None) -> None:
        super().__init__(record, job, pool)
        self.saves = OwnSaves(self)
        self.worker_restarts = self._helpful_worker_restarts()
        self.time = self.errors[0].time if self.errors else self.end.time if self.end else record.end
        self.remedy = self._remedy()
        self.was_carried_on_gpu = self.remedy in _GPU_REMEDIES
        self.time, self.firing = self._moment()
        self.pool = str(self.firing.fields["pool"]) if self.firing else self._suspect_pool()
        self.run_up = self._run_up()
        # At the peak: the pool, the job's part of it, and how much of that devwatch's saves took.
        peak = self.run_up[-1] if self.run_up else None
        self.reading = self.reading_in(peak) if peak else None
        self.is_on_device = self.reading is not None and self.reading.is_device
        self.is_in_ram = self.reading is not None and self.reading.is_ram
        self.job_use = self.job_use_in(peak) if peak else None
        self.save_use = self.save_use_in(peak) if peak else 0

    @property
    def was_precaution(self) -> bool:
        """Whether the job ended by itself, and not of memory, after nothing but saves and released caches."""
        has_exited = self.end is not None and self.end.status is not None and not self.was_cut_off
        if not has_exited or self.was_stopped or self._died_suspiciously():
            return False
        if self.remedy or self.events.where("spilled") or self.worker_restarts or self.followed_other_node:
            return False
        actions = [event.fields for event in self.actions if event.fields.get("code") != "not_needed"]
        is_mild = (a.get("action") in _PRECAUTIONS and a.get("code") != "dry_run" for a in actions)
        return bool(actions) and all(is_mild)

    @property
    def is_server(self) -> bool:
        """Whether the workers that were replaced were a server's."""
        return "server" in self.worker_restarts.first

    @cached_property
    def device_memory(self) -> device_memory.DeviceMemory | None:
        """At the error. In a job that spilled and lived, at the highest peak."""
        fields = self.seen_at_error("memory_measured")
        if not self.failure:
            measured = (event.fields for event in self.events.where("memory_measured"))
            fields = max(measured, key=lambda fields: fields.get("peak_bytes", 0), default={})
        return device_memory.read(fields, None if self.spill_bytes else self.failure)

    @property
    def others_use(self) -> int:
        """What others held of the pool at its peak. A driver may still count an earlier try of the job among them."""
        if self.reading is None:
            return 0
        others, held = (self.reading.used or 0) - (self.job_use or 0), self.reading.processes or {}
        tries = [tree for tree in self.record.all(TreeEntry) if self.is_exec and tree.job != self.job_id]
        if tries and self.failure and self.device_memory:  # what the job itself measured cannot be stale
            return min(others, self.device_memory.outside_bytes)
        return others - sum(held.get(process.pid, 0) for tree in tries for process in tree.processes)

    @property
    def allocator_figures(self) -> tuple[int, int] | None:
        """Bytes in live tensors, and bytes reserved with none in them."""
        if (failure := self.failure) and failure.allocated is not None and failure.cached is not None:
            return max(0, failure.allocated - self.spill_bytes), failure.cached  # torch counts all the spill
        job = self.job_in(self.run_up[-1]) if self.run_up else None
        if job and self.pool and (reserved := job.reserved.get(self.pool)):
            cached = min(reserved, job.cached.get(self.pool, 0))
            return reserved - cached, cached
        return None

    # These three are about the incident's pool, unless `pool` names another.

    def reading_in(self, entry: SampleEntry, pool: str | None = None) -> Reading | None:
        pool = pool or self.pool
        return next((r for r in entry.sample.readings if r.pool == pool and r.used is not None), None)

    def job_use_in(self, entry: SampleEntry, pool: str | None = None) -> int | None:
        return job.use.get(pool or self.pool or "") if (job := self.job_in(entry)) else None

    def pool_use_in(self, entry: SampleEntry, pool: str | None = None) -> int | None:
        return reading.used if (reading := self.reading_in(entry, pool)) else None

    @cached_property
    def pool_series(self) -> list[Point]:
        return [(entry.time, self.pool_use_in(entry) or 0) for entry in self.run_up]

    @cached_property
    def job_series(self) -> list[Point]:
        """The job's own use of the pool: without the time that devwatch spent saving it, or what that took."""
        own = (entry for entry in self.run_up if not (self.is_in_ram and self.saves.is_under_way(entry.time)))
        sizes = ((entry, use) for entry in own if (use := self.job_use_in(entry)) is not None)
        return [(e.time, use + self.swapped_in(e) - self.save_use_in(e)) for e, use in sizes]

    @cached_property
    def job_rise(self) -> Rise | None:
        return rise_if_any(self.job_series)

    def swapped_in(self, entry: SampleEntry) -> int:
        """What the job would hold of the pool besides, were it not for --swap."""
        job, reading = self.job_in(entry), self.reading_in(entry)
        return job.swapped if job and reading and reading.is_ram else 0

    def save_use_in(self, entry: SampleEntry) -> int:
        """The part of the job's use of the pool that devwatch's saves took."""
        return min(self.saves.taken[entry.time], self.job_use_in(entry) or 0) if self.is_in_ram else 0

    def during(self, rise: Rise) -> list[SampleEntry]:
        return [entry for entry in self.run_up if rise.start[0] <= entry.time <= rise.peak[0]]

    def steps_during(self, rise: Rise) -> list[int]:
        return [self.steps_in(entry) for entry in self.during(rise)]

    def largest_growth(self, rise: Rise) -> tuple[str, int | None]:
        """The role that grew most, and the PID that grew most within that role.

        A fork moves a share of its parent's pages to the child, and that is no growth. So intervals are left out
        in which a process came or went, or shrank at a stroke.
        """
        during = self.during(rise)
        own = [entry for entry in during if not self.saves.is_under_way(entry.time)] or during
        samples = [{(self.role_of(pid, e), pid): size for pid, size in self.held_in(e).items()} for e in own]
        pairs = [
            (before, after)
            for before, after in itertools.pairwise(samples)
            if before.keys() == after.keys()
            and all(size - after[process] < rise.amount / 20 for process, size in before.items())
        ]
        if sum(sum(after.values()) - sum(before.values()) for before, after in pairs) < rise.amount / 4:
            pairs = [(samples[0], samples[-1])]  # it was the new processes themselves
        by_role: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for before, after in pairs:
            for role, pid in after | before:
                by_role[role][pid] += after.get((role, pid), 0) - before.get((role, pid), 0)
        role = max(by_role, key=lambda role: by_role[role].total(), default="trainer")
        return role, by_role[role].most_common(1)[0][0] if by_role else None

    def _remedy(self) -> Remedy | None:
        if self.was_stopped or self._died_suspiciously():
            return None
        if self.events.where("swapped"):
            return "swapped"
        if self.worker_restarts.where(before_stop=True) or self.is_server:
            return "workers_restarted"
        if any(":" not in str(firing.fields.get("source")) for firing in self.firings):  # RAM was short too
            return None
        return next((remedy for remedy in _GPU_REMEDIES if self.events.where(remedy)), None)

    def _moment(self) -> tuple[float, EventEntry | None]:
        """When the trouble was at its worst, and the firing that answered it, if a rule did."""
        if self.remedy == "swapped":  # as the last round began
            last = self.events.where("swapped")[-1]
            return last.time - last.fields.get("seconds", 0), None
        if self.remedy == "workers_restarted":  # just before new workers last replaced the old ones
            ended = self.worker_restarts[-1].time
            starts = self.events.where("action_started", action="restart_workers")
            began = max((event.time for event in starts if event.time <= ended), default=ended)
            done = self.actions.where(action="restart_workers", outcome="done")
            # A running server is judged at once, when its action has yet to finish.
            rules = {event.fields.get("rule") for event in (*done, self.worker_restarts[-1])}
            firings = [e for e in self.firings if e.time <= began and e.fields.get("rule") in rules]
            return began, firings[-1] if firings else None
        if self.remedy:
            return min(self.time, self.events.where(self.remedy)[0].time + signs.LAST_SECONDS / 2), None
        if not self.firings or (self._died_suspiciously() and not self.was_stopped):
            return self.time, None
        # When devwatch began to end the job, else the last firing.
        stops = [e for e in self.actions.where(outcome="done") if e.fields.get("action") in ("stop", "kill")]
        decisive = self.firings.where(rule=stops[0].fields.get("rule")) if stops else None
        firing = (decisive or self.firings)[-1]
        endings = (e.time for e in self.events if e.fields.get("phase") in ("stopping", "killing"))
        return next((time for time in endings if time >= firing.time), firing.time), firing

    def _suspect_pool(self) -> str | None:
        readings, kind = self._last_readings(), self.failure_kind
        if self.remedy == "swapped":
            return str(self.events.where("swapped").last.get("pool"))
        if kind == "device_oom" or self.was_carried_on_gpu:
            suspects = [reading for reading in readings if reading.is_device]
        elif self.was_oom_killed:
            suspects = [reading for reading in readings if reading.kind in ("host", "cgroup")]
        elif kind in ("shm", "bus_error") or self.died_of(signal.SIGBUS):
            suspects = [reading for reading in readings if reading.kind == "shm"]
        else:
            tight = [r for r in readings if signs.is_tight(r) and (self.was_stopped or not r.is_device)]
            suspects = tight or [reading for reading in readings if reading.is_ram]
        fullest = min(suspects, key=lambda r: ((r.free or 0) + r.reclaimable) / (r.total or 1), default=None)
        return fullest.pool if fullest else None

    def _run_up(self) -> list[SampleEntry]:
        """The samples up to the pool's peak, from the first optimizer step or the last new workers if known."""
        known = [s for s in self.samples if s.time <= self.time and self.reading_in(s)]
        last = [s for s in known if known[-1].time - s.time <= signs.LAST_SECONDS]
        peak = known[-1:] if self.firing else sorted(last, key=self._demand_in)[-1:]
        run_up = [s for s in known if s.time <= peak[0].time]
        # New workers have been measured only by the time that the stop is dropped. After the firing of a stop
        # that went ahead, they came too late.
        until = self.firing.time if self.firing and self.was_stopped else self.time
        loaded = self.events.where("worker_ready")  # what a server's workers take to load is no growth
        restarts = (*self.worker_restarts, *self.actions.where(code="workers_replaced"), *loaded)
        restarted = max((event.time for event in restarts if event.time < until), default=-math.inf)
        if len(with_these_workers := [s for s in run_up if s.time > restarted]) >= LEAST_SAMPLES:
            run_up = with_these_workers
        stepping = [s for s in run_up if self.steps_in(s)]
        return self._without_unmeasured_forks(stepping if len(stepping) >= LEAST_SAMPLES else run_up)

    def _without_unmeasured_forks(self, samples: list[SampleEntry]) -> list[SampleEntry]:
        """A parent's share may be divided before its fork's is counted. The dip is no start of a rise."""
        kept, large_at = [], dict[int, float]()
        for entry in reversed(samples):
            sizes = self.held_in(entry)
            large_at |= {pid: entry.time for pid, size in sizes.items() if size >= FORK_BYTES}
            small = (pid for pid, size in sizes.items() if size < UNMEASURED_BYTES)
            if all(large_at.get(pid, math.inf) - entry.time > MEASURING_SECONDS for pid in small):
                kept.append(entry)
        return kept[::-1] if len(kept) >= LEAST_SAMPLES else samples

    def _demand_in(self, entry: SampleEntry) -> int:
        return (self.pool_use_in(entry) or 0) + self.swapped_in(entry)

    def _helpful_worker_restarts(self) -> Events:
        told = self.events.where("workers_restarted", "workers_restart_ineffective")
        pairs = itertools.zip_longest(told, told[1:])
        return Events(e for e, later in pairs if e.event == (later or e).event == "workers_restarted")

    def _died_suspiciously(self) -> bool:
        if self.failure or self.was_oom_killed or self.died_of(signal.SIGKILL) or self.died_of(signal.SIGBUS):
            return True
        failed = self.end is not None and self.end.status not in (0, None) and not self.end.interrupted
        return (failed or self.ends_abruptly) and any(map(signs.is_tight, self._last_readings()))

    def _last_readings(self) -> list[Reading]:
        before = [entry for entry in self.samples if entry.time <= self.time]
        return [
            reading
            for entry in before
            if before[-1].time - entry.time <= signs.LAST_SECONDS and (job := self.job_in(entry))
            for reading in entry.sample.readings
            if reading.pool in job.use and reading.used is not None
        ]


class OwnSaves:
    """The RAM that devwatch's own saves took in a job. It is in every sample, and is never the job's growth.

    A process that saves runs none of its script, so what it gains meanwhile is devwatch's.
    """

    def __init__(self, history: JobHistory) -> None:
        # When each save began and ended. One whose process died in it has no end.
        answers = history.actions.where(action="checkpoint")
        ends = [event.time for event in answers if event.fields.get("code") != "connection_lost"]
        self._spans = [
            (start.time, min((end for end in ends if end >= start.time), default=math.inf))
            for start in history.events.where("checkpoint_started")
        ]
        self.taken: dict[float, int] = {}  # by the sample's time
        # malloc may keep what a save has freed. Later saves reuse that, so the leftovers do not add up.
        kept = gained = 0
        own_before = total_before = math.inf
        # A new worker may be sampled before its role is known.
        workers = {pid for entry in history.samples for pid in history.held_in(entry, "worker")}
        for entry in history.samples:
            held = history.held_in(entry)
            total, own = sum(held.values()), sum(size for pid, size in held.items() if pid not in workers)
            # Workers that exit leave their share of the common pages to the trainer, and the job gains nothing.
            growth = int(max(0, min(own - own_before, total - total_before)))
            if self.is_under_way(entry.time):
                gained = growth
            else:
                kept, gained = max(kept, min(gained, growth)), 0
                own_before, total_before = own, total
            self.taken[entry.time] = kept + gained

    def is_under_way(self, time: float) -> bool:
        return any(began < time <= ended for began, ended in self._spans)
