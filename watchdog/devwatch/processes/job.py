"""A job as the supervisor holds it: its processes, its memory, its agents, and what is being done to it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio

from devwatch.config.schema import Selector
from devwatch.ipc.peers import Answer, Peer
from devwatch.model import Result
from devwatch.processes.meter import Meter
from devwatch.processes.process import has_memory, started_at
from devwatch.processes.tree import Tree
from devwatch.processes.turns import Turns
from devwatch.sources.job import TreeMemory

# Until a save has been timed: a slow network disk, and a step to finish first.
ASSUMED_SAVE_BYTES_PER_SECOND, ASSUMED_SAVE_OVERHEAD_SECONDS = 100 << 20, 1.0
LONGEST_SAVE_SECONDS = 3600.0
WRAPPER_SECONDS = 0.5  # an `exec` that is stuck does not get a veto
_WORST_FIRST = ("failed", "timed_out", "done", "skipped")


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
    turns: Turns | None = None  # kept by its `exec`

    agents: list[Peer] = field(default_factory=list)
    memory: TreeMemory = field(default_factory=TreeMemory)

    ending: Literal["stop", "kill"] | None = None  # under way
    signalled_at: float | None = None  # when devwatch last sent a signal that ends jobs
    saving: "SharedWork | None" = None
    timed_save_seconds: float | None = None
    released_at: float = 0.0
    futile_releases: int = 0  # in a row

    def __post_init__(self) -> None:
        self.pid, self.script = self.tree.root.pid, self.name
        self.started = started_at(self.tree.root)
        self.id = f"{self.pid}@{self.tree.root.create_time():.2f}"
        self.meter = Meter(self.tree, self.memory, is_trusted=self.is_trusted)

    def be_selected_by(self, selector: Selector | None) -> None:
        self.selector = selector
        self.may_signal = selector is not None and not selector.protect
        self.name = (selector and selector.name) or self.script

    @property
    def protected(self) -> bool:
        return self.selector is not None and self.selector.protect

    @property
    def no_signal_reason(self) -> str:
        if self.protected:
            return "the job's [[job]] table says protect = true"
        return "the job only announced itself; select it with [[job]] to let devwatch signal it"

    @property
    def without_agent(self) -> Result:
        return Result("skipped", f"the job has no agent; {self.no_agent_hint}")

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
        """Its `exec` has the last word, but may not have connected yet."""
        if self.wrapper:
            return self.wrapper.dry_run
        return self.started_dry or any(peer.dry_run for peer in self.agents)

    @property
    def wrapper(self) -> Peer | None:
        """The `exec` that guards this job too."""
        return next((peer for peer in self.agents if peer.hello.role == "exec"), None)

    @property
    def state_bytes(self) -> int:
        return sum(peer.state.state_bytes or 0 for peer in self.agents)

    @property
    def save_seconds(self) -> float:
        if self.timed_save_seconds is not None:
            return min(self.timed_save_seconds, LONGEST_SAVE_SECONDS)
        if not self.state_bytes:
            return 0.0
        assumed = ASSUMED_SAVE_OVERHEAD_SECONDS + self.state_bytes / ASSUMED_SAVE_BYTES_PER_SECOND
        return min(assumed, LONGEST_SAVE_SECONDS)

    async def ask_wrapper(
        self, action: str, timeout: float = WRAPPER_SECONDS, **options: Any
    ) -> Result | None:
        """None if no `exec` guards the job, or it does not answer at once."""
        if self.wrapper:
            with anyio.move_on_after(WRAPPER_SECONDS):
                answer = await self.wrapper.request(action, timeout, **options)
                return answer if answer.outcome in ("done", "skipped") else None
        return None

    async def ask_agents(
        self, action: str, timeout: float, on_progress: Callable[[Answer], None] | None = None, **options: Any
    ) -> Result:
        """Asks every rank, and reports the worst that came of it."""
        agents = [peer for peer in self.agents if peer.steps] or list(self.agents)
        if not agents:
            return self.without_agent
        results: list[Result] = []

        async def ask(peer: Peer) -> None:
            results.append(await peer.request(action, timeout, on_progress, **options))

        async with anyio.create_task_group() as tasks:
            for peer in agents:
                tasks.start_soon(ask, peer)
        worst = min(results, key=lambda result: _WORST_FIRST.index(result.outcome))
        freed = [result.freed_bytes for result in results if result.freed_bytes is not None]
        return Result(worst.outcome, worst.detail, sum(freed) if freed else None)


@dataclass
class SharedWork:
    """Work that several rules may want at once. Latecomers wait for the first one's result."""

    finished: anyio.Event = field(default_factory=anyio.Event)
    result: Result = field(default_factory=lambda: Result("failed", "it was interrupted"))


def name_for(argv: Sequence[str]) -> str:
    """What a person would call a command: its script, else its program."""
    script = next((word for word in argv if word.endswith((".py", ".sh"))), argv[0] if argv else "job")
    return script.rpartition("/")[2][:64]
