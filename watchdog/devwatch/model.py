"""Frozen values that every part shares. Sizes are bytes; times are seconds on the monotonic clock."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Outcome = Literal["done", "skipped", "failed", "timed_out"]
Level = Literal["debug", "info", "warning", "error"]
# Why an action ended as it did, where another part has to know. Records store these, so none is ever renamed.
ResultCode = Literal[
    "dry_run", "not_needed", "still_recent", "workers_replaced", "no_agent", "connection_lost",
    "too_large", "no_respawn",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Reading:
    """One pool of memory at one moment. What is unknown is None, and `reason` says why."""

    source: str  # host, cgroup, shm, job, or a device such as cuda:0
    pool: str  # the stable identity: a UUID, a cgroup's path
    total: int | None = None
    free: int | None = None
    overdraft: int = 0  # use beyond `total`, which only --limit allows
    reclaimable: int = 0  # not free, yet spent before anything dies: swap, slab, ZFS's ARC
    cached: int = 0  # held by the jobs' allocators with no live tensor in it
    pressure: float | None = None  # percent of the last 10 s in which some task stalled on memory
    throttle_at: int | None = None  # a cgroup's memory.high
    shares_host: bool = False  # a device whose memory is the host's
    name: str | None = None  # a device's model, or the [[job]] table that sets a job's limit
    processes: Mapping[int, int] | None = None  # a device's bytes by PID, as its driver lists them
    reason: str | None = None

    @property
    def kind(self) -> str:
        return self.source.partition(":")[0]

    @property
    def is_device(self) -> bool:
        return ":" in self.source

    @property
    def is_ram(self) -> bool:
        return self.kind in ("host", "cgroup", "job")

    @property
    def used(self) -> int | None:
        if self.total is None or self.free is None:
            return None
        return self.total - self.free + self.overdraft


@dataclass(frozen=True, slots=True)
class Spare:
    """A server's worker that has grown, and that the server can do without for a while."""

    gain: int  # what it holds beyond the most that a new worker takes to load
    load_seconds: float
    is_settled: bool  # no worker has loaded lately
    promised: int = 0  # what a successor that is loading has yet to take


@dataclass(frozen=True, slots=True)
class Job:
    """A process tree, as the policy sees it at one moment."""

    id: str  # never reused, unlike a PID
    name: str
    pid: int
    started: float
    use: Mapping[str, int | None]  # by pool, for every pool that the job draws on
    reserved: Mapping[str, int] = field(default_factory=dict)  # by pool, as torch's allocator reports it
    fractions: Mapping[str, float] = field(default_factory=dict)  # its env limits, by variable
    save_seconds: float = 0.0  # how long a checkpoint is expected to take
    stepping: bool = False  # its agent has seen an optimizer step
    owner: int | None = None  # a user id
    selector: str | None = None  # the name of the [[job]] table that selects it
    priority: int = 0
    protected: bool = False
    cached: Mapping[str, int] = field(default_factory=dict)  # by pool: reserved, with no live tensor in it
    failed_allocations: Mapping[str, int] = field(default_factory=dict)  # by pool, since it started
    # By pool: what each job under another `exec` took of the last stretch of its fall, and of the last minute.
    peer_shares: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    peer_shares_of_minute: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    worker_restarts: int = 0  # how often devwatch has replaced workers of its
    caught_errors: Mapping[str, int] = field(default_factory=dict)  # by pool: out-of-memory errors so far
    leaked: Mapping[str, int] = field(default_factory=dict)  # by pool: bytes, while a leak is behind those
    spares: Mapping[str, Spare] = field(default_factory=dict)  # by pool
    can_swap: bool = False  # it runs under --swap, which has not been given up
    swapped: int = 0  # what --swap has on disk; `use` counts only RAM
    code: int = 0  # the files that it runs from, which the kernel counts as a cache


@dataclass(frozen=True, slots=True)
class Sample:
    """All that the policy is told at one moment."""

    time: float
    readings: tuple[Reading, ...]
    jobs: tuple[Job, ...] = ()
    fractions: Mapping[str, float] = field(default_factory=dict)  # devwatch's own env limits


@dataclass(frozen=True, slots=True)
class Decision:
    """A rule fired or cleared on one pool."""

    change: Literal["fired", "cleared"]
    rule: str
    reading: Reading
    jobs: tuple[str, ...] = ()  # ids of the jobs that it concerns
    culprit: str | None = None  # the one among them shown to be consuming the pool
    seconds_left: float | None = None


@dataclass(frozen=True, slots=True)
class Result:
    """How an action ended. `detail` is for people, and `code` for programs."""

    outcome: Outcome
    detail: str | None = None
    freed_bytes: int | None = None
    code: ResultCode | None = None


DRY_RUN = Result("skipped", "dry run", code="dry_run")


@dataclass(frozen=True, slots=True)
class Event:
    """One line of the log. Fields are flat and ready for JSON."""

    timestamp: float  # seconds since the epoch
    level: Level
    name: str
    fields: Mapping[str, Any]


class Emit(Protocol):
    """Publishes an event. It never blocks and never raises."""

    def __call__(self, event: str, level: Level = "info", /, **fields: Any) -> None: ...
