"""A job as the supervisor holds it: its processes, its memory, its agents and its place in the lifecycle."""

import os
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio
import psutil

from devwatch.config.schema import Action, Kill, RestartWorkers, Selector, Signal, Stop
from devwatch.ipc.peers import Peer
from devwatch.model import DRY_RUN, Result
from devwatch.policy import programs
from devwatch.policy.plan import JobState, Phase
from devwatch.processes.meter import Meter
from devwatch.processes.process import has_memory, started_at
from devwatch.processes.servers import Servers
from devwatch.processes.tree import Tree
from devwatch.sources.job import TreeMemory

# Until a save has been timed: a slow network disk, and a step to finish first.
ASSUMED_SAVE_BYTES_PER_SECOND, ASSUMED_SAVE_OVERHEAD_SECONDS = 100 << 20, 1.0
LONGEST_SAVE_SECONDS = 3600.0
PARENTS_WEIGHT = 0.8
WRAPPER_SECONDS = 0.5  # an `exec` that is stuck must not hold up the daemon
STARTING_SECONDS = 600.0  # a torch job with no step by then is no trainer, and may have results to save
RAM = "ram"  # beside the devices' pools, as a key of `sizes`


@dataclass(eq=False)
class LiveJob:
    name: str
    tree: Tree
    may_signal: bool
    uid: int
    limit: int | None = None
    environ: Mapping[str, str] = field(default_factory=dict)  # only the variables that choose devices
    fractions: Mapping[str, float] = field(default_factory=dict)
    no_agent_hint: str = "add devwatch.attach() to the script, or start it with `devwatch exec`"
    under_exec: bool = False
    started_dry: bool = False
    selector: Selector | None = None
    can_swap: bool = False
    swapped: int = 0  # bytes
    state: JobState = field(default_factory=JobState)

    def __post_init__(self) -> None:
        self.pid, self.script = self.tree.root.pid, self.name
        self.started = started_at(self.tree.root)
        self.id = f"{self.pid}@{self.tree.root.create_time():.2f}"
        self.agents: list[Peer] = []
        self.inspectors: list[Peer] = []  # in Pythons that have no agent
        self.memory = TreeMemory()
        self.meter = Meter(self.tree, self.memory, is_trusted=self.is_trusted)
        self.sizes: dict[str, Mapping[int, int]] = {}  # of each process
        self.peer_shares: dict[str, tuple[float, ...]] = {}
        self.peer_shares_of_minute: dict[str, tuple[float, ...]] = {}
        self.has_handler = False  # for SIGTERM, when last looked at
        self.worker_restarts = 0
        self.servers = Servers(self.tree)
        self.save_progress: dict[str, int | None] = {}
        self.timed_save_seconds: float | None = None
        # By kind of memory: when caches were last released, and how many releases in a row freed little.
        self.releases: dict[str | None, tuple[float, int]] = {}
        self._peaks: defaultdict[str, programs.Peaks] = defaultdict(programs.Peaks)
        self._peaks_without_copies = programs.Peaks()

    def set_selector(self, selector: Selector | None) -> None:
        self.selector = selector
        self.may_signal = selector is not None and not selector.protect
        self.limit = (
            int(selector.limit) if selector and selector.limit else None
        )  # a record takes no subclass
        self.name = (selector and selector.name) or self.script

    def note_sizes(self, key: str, sizes: Mapping[int, int]) -> None:
        self.sizes[key] = sizes
        self._peaks[key] = programs.record_peak(self._peaks[key], sizes, time.monotonic())
        for server in self.servers.found.values():
            # A fork counts as empty until it has been measured, and would then seem to have grown.
            known = {pid: sizes[pid] for pid in sizes.keys() & self.memory.measurement.shares.keys()}
            server.observe(key, known if key == RAM else sizes, is_device=key != RAM)

    def growth(self, key: str) -> dict[int, int]:
        return programs.growth(self._peaks[key], self.sizes.get(key, {}))

    def note_ram(self) -> None:
        self.note_sizes(RAM, self.memory.by_process)
        peaks, sizes = self._peaks_without_copies, self.memory.without_copies
        self._peaks_without_copies = programs.record_peak(peaks, sizes, time.monotonic())

    def growth_without_copies(self) -> dict[int, int]:
        return programs.growth(self._peaks_without_copies, self.memory.without_copies)

    def peer_in(self, process: psutil.Process) -> Peer | None:
        """That process's agent or inspector."""
        return next((peer for peer in (*self.agents, *self.inspectors) if peer.pid == process.pid), None)

    @property
    def fields(self) -> dict[str, Any]:
        """What every event about the job has."""
        return {"job": self.name, "pid": self.pid}

    @property
    def ending(self) -> Literal["stop", "kill"] | None:
        return None if self.state.ending is None else "kill" if self.state.phase is Phase.KILLING else "stop"

    @property
    def protected(self) -> bool:
        return self.selector is not None and self.selector.protect

    @property
    def is_trusted(self) -> bool:
        """Whether its user could do all that devwatch can anyway."""
        return self.uid in (0, os.geteuid())

    @property
    def is_running(self) -> bool:
        """False as soon as the main process begins to exit, and so has no memory map."""
        return self.ending is None and has_memory(self.tree.root)

    @property
    def dry_run(self) -> bool:
        """Its `exec` decides, but may not have connected yet."""
        if self.wrapper:
            return self.wrapper.dry_run
        return self.started_dry or any(peer.dry_run for peer in self.agents)

    @property
    def wrapper(self) -> Peer | None:
        """The `exec` that guards this job too."""
        return next((peer for peer in self.agents if peer.hello.role == "exec"), None)

    @property
    def steps(self) -> int:
        """The optimizer steps of the process that has taken most."""
        return max((peer.steps for peer in self.agents), default=0)

    @property
    def is_server(self) -> bool:
        return self.servers.is_server and not self.steps

    @property
    def has_replaceable_workers(self) -> bool:
        """Whether it has a server's master that may start new ones. Its own agents replace a trainer's."""
        return any(server.children for server in self.servers.found.values()) and not self.steps

    @property
    def may_have_work(self) -> bool:
        """For a SIGTERM handler to save. Without an agent, nothing shows that a trainer has yet to begin."""
        has_torch = any(peer.state.has_torch for peer in self.agents)
        is_starting = has_torch and not self.steps and time.monotonic() - self.started < STARTING_SECONDS
        return not (self.is_server or is_starting)

    @property
    def leaking_pids(self) -> set[int]:
        """Of the processes whose GPU errors their agent has traced to a leak."""
        return {peer.pid for peer in self.agents if any(d.get("leaked") for d in peer.state.devices)}

    @property
    def state_bytes(self) -> int:
        return sum(peer.state.state_bytes or 0 for peer in self.agents)

    @property
    def save_seconds(self) -> float:
        assumed = ASSUMED_SAVE_OVERHEAD_SECONDS + self.state_bytes / ASSUMED_SAVE_BYTES_PER_SECOND
        return min(self.timed_save_seconds or (assumed if self.state_bytes else 0.0), LONGEST_SAVE_SECONDS)

    def foremost(self, amounts: Mapping[int, int]) -> psutil.Process | None:
        """The one with most. A parent's share of pages grows as fast as its forks copy them, so it loses a near tie."""
        members = [process for pid, process in self.tree.members.items() if pid in amounts]
        weight = {True: PARENTS_WEIGHT, False: 1.0}
        return max(members, key=lambda p: amounts[p.pid] * weight[bool(self.tree.children(p))], default=None)

    def refusal(self, action: Action, *, dry_run: bool, has_agent: bool = True) -> Result | None:
        """Why the action cannot be taken on this job, if it cannot."""
        if dry_run or self.dry_run:
            return DRY_RUN
        ends_worker = isinstance(action, RestartWorkers) and self.has_replaceable_workers
        if not (ends_worker or isinstance(action, Signal | Stop | Kill)):
            no_agent = Result("skipped", f"the job has no agent; {self.no_agent_hint}", code="no_agent")
            return None if has_agent else no_agent
        if self.protected:
            return Result("skipped", "the job's [[job]] table says protect = true")
        unselected = "the job only announced itself; select it with [[job]] to let devwatch signal it"
        return None if self.may_signal else Result("skipped", unselected)

    def tell_wrapper(self, *, ended: bool) -> None:
        """That the job is getting a signal from us, so that its `exec` exits with 75."""
        if self.wrapper:
            self.wrapper.channel.send("signalled", ended=ended)

    async def ask_wrapper(
        self, action: str, timeout: float = WRAPPER_SECONDS, **options: Any
    ) -> Result | None:
        """None if no `exec` guards the job, or it does not answer at once."""
        if self.wrapper:
            with anyio.move_on_after(WRAPPER_SECONDS):
                answer = await self.wrapper.request(action, timeout, **options)
                return answer if answer.outcome in ("done", "skipped") else None
        return None
