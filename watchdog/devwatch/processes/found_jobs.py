"""The registry of `run`: jobs that [[job]] selects, which may be signalled, and jobs that announce themselves."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import anyio
import psutil

from devwatch import limits, protocol
from devwatch.config.schema import Selector
from devwatch.errors import UserError
from devwatch.ipc.identity import spoken_for
from devwatch.ipc.peers import Peer, Report
from devwatch.model import Emit
from devwatch.processes.finding import LOOK_SECONDS, Finder
from devwatch.processes.job import LiveJob, name_for
from devwatch.processes.process import is_alive
from devwatch.processes.registry import JobRegistry
from devwatch.processes.tree import Tree
from devwatch.sources.gpu import visibility
from devwatch.threads import off_loop

# The share of one core that the census may take. It binds only where there are thousands of processes.
CALM_DUTY, BUSY_DUTY = 0.003, 0.1
LONGEST_CALM_SECONDS, LONGEST_BUSY_SECONDS = 5.0, 0.5
CONFIRMED_PER_CENSUS = 8  # jobs that look alive, asked whether their PID is still theirs
LONGEST_VARIABLE = 4096
# All that a job may put in the daemon's log.
_REPORTS: dict[str, dict[str, type]] = {
    "checkpoint_saved": {"path": str, "step": int, "exact": bool},
    "job_error": {"kind": str, "message": str},
}


class FoundJobs(JobRegistry):
    def __init__(self, emit: Emit, selectors: Sequence[Selector]) -> None:
        super().__init__(emit)
        self.status_for: Callable[[int], dict[str, Any]] = lambda _uid: {}
        self.counted = anyio.Event()  # set after the first census
        self._finder = Finder(self._table, selectors)
        self._peers: dict[Peer, psutil.Process] = {}  # with the process that each speaks for
        self._unconfirmed: list[str] = []
        self._unreadable: set[psutil.Process] = set()
        self._counted_at = self._census_cost = 0.0

    def select(self, selectors: Sequence[Selector]) -> None:
        if selectors != self._finder.selectors:
            self._finder = Finder(self._table, selectors)
            for job in self.jobs.values():
                job.be_selected_by(None)  # until the census has seen that it still is
            self.prompt()

    async def admit(self, peer: Peer) -> bool:
        if peer.hello.role == "client":
            await peer.channel.deliver("status", **self.status_for(peer.uid))
            return False
        if any(other.pid == peer.pid for other in self._peers) or not (process := spoken_for(peer)):
            return False
        self._peers[peer] = process
        self.prompt()
        return True

    def dismiss(self, peer: Peer) -> None:
        super().dismiss(peer)
        self._peers.pop(peer, None)

    def hear(self, peer: Peer, report: Report) -> None:
        """Once for each save, where the checkpoint is; once in all, what the job died of."""
        job = next((job for job in self.jobs.values() if peer in job.agents), None)
        if job is None or report.event not in _REPORTS:
            return
        occasion = job.saving if report.event == "checkpoint_saved" else peer
        if occasion is not None and peer.heard_on.get(report.event) is not occasion:
            peer.heard_on[report.event] = occasion
            kinds = _REPORTS[report.event]
            fields = {key: value for key, value in report.fields.items() if type(value) is kinds.get(key)}
            self._emit(report.event, job=job.name, pid=self._peers[peer].pid, **fields)

    async def _scan(self) -> None:
        rest = min(self._census_cost / CALM_DUTY, LONGEST_CALM_SECONDS)
        is_due = anyio.current_time() - self._counted_at >= rest or self._has_news()
        if is_due and not self._is_idle:
            least_rest = min(self._census_cost / BUSY_DUTY, LONGEST_BUSY_SECONDS)
            await anyio.sleep_until(self._counted_at + least_rest)  # however often users announce jobs
            began = time.thread_time()
            await self._table.scan()
            self._drop_exited()
            self._census_cost = time.thread_time() - began if self.counted.is_set() else 0.0
            self._counted_at = anyio.current_time()
            await self._find_selected()
            await self._seat_peers()
            self._release_unwanted()
        self.counted.set()

    @property
    def _is_idle(self) -> bool:
        return not (self._finder.selectors or self._peers or self.jobs)

    def _has_news(self) -> bool:
        jobs = self.jobs.values()
        return (
            self._hurried
            or not self._finder.has_searched
            or len(self._peers) != sum(len(job.agents) for job in jobs)
            or any(job.pid not in job.memory.by_process for job in jobs)
        )

    def _drop_exited(self) -> None:
        self._unconfirmed = self._unconfirmed or list(self.jobs)
        due = set(self._unconfirmed[-CONFIRMED_PER_CENSUS:])
        del self._unconfirmed[-CONFIRMED_PER_CENSUS:]
        for job in list(self.jobs.values()):
            job.tree.refresh()
            looks_alive = job.pid in job.tree.members and job.pid in job.memory.by_process
            if job.ending is None and (job.id in due or not looks_alive) and not is_alive(job.tree.root):
                self._drop(job, "job_exited")

    def _release_unwanted(self) -> None:
        for job in [job for job in self.jobs.values() if not (job.selector or job.agents or job.ending)]:
            if self._finder.has_searched and is_alive(job.tree.root):
                self._drop(job, "job_released")

    def _drop(self, job: LiveJob, event: str | None = None) -> None:
        if event:
            self._emit(event, job=job.name, pid=job.pid)
        del self.jobs[job.id]
        job.meter.close()

    async def _find_selected(self) -> None:
        finder = self._finder
        taken = {pid for job in self.jobs.values() if job.selector for pid in job.tree.members}
        findings = await finder.search(taken, hurried=self._hurried)
        if findings is None or finder is not self._finder:
            return
        for known in self.jobs.values():
            if known.selector and (protector := _protector(known.tree, findings.protected)):
                known.be_selected_by(protector)
        for process, selector in findings.roots:
            job = next((job for job in self.jobs.values() if job.tree.root == process), None)
            job = job or await self._describe(process)
            if job and finder is self._finder:  # the config may have changed meanwhile
                job.be_selected_by(_protector(job.tree, findings.protected) or selector)
                await self._take_up(job)

    async def _take_up(self, job: LiveJob) -> None:
        # A job gives way to a selected one with the same processes, and brings its protection along.
        for other in [other for other in self.jobs.values() if other is not job and other.ending is None]:
            if not other.tree.members.keys().isdisjoint(job.tree.members):
                if other.protected:
                    job.be_selected_by(other.selector)
                self._drop(other)
        if job.id not in self.jobs:
            await self._add(job)

    async def _seat_peers(self) -> None:
        seated = {peer for job in self.jobs.values() for peer in job.agents}
        for peer, process in [item for item in self._peers.items() if item[0] not in seated]:
            job = self._job_around(process.pid, peer.uid) or await self._describe(process)
            if job and peer.connected:
                job.agents.append(peer)
                if job.id not in self.jobs:
                    await self._add(job)

    def _job_around(self, pid: int, uid: int) -> LiveJob | None:
        """The job that holds a process, else one that it started, as a launch script does."""
        holding = (job for job in self.jobs.values() if pid in job.tree.members)
        started = (
            job for job in self.jobs.values() if job.uid == uid and pid in self._table.ancestors(job.pid)
        )
        return next(holding, None) or next(started, None)

    async def _describe(self, process: psutil.Process) -> LiveJob | None:
        self._unreadable = set(filter(is_alive, self._unreadable))
        if process in self._unreadable:
            return None
        tree = Tree(process, self._table)
        tree.refresh()
        with contextlib.suppress(psutil.Error):
            with anyio.move_on_after(LOOK_SECONDS):
                job = await off_loop(lambda: _describe(tree))
                return job if is_alive(process) else None
            self._unreadable.add(process)  # each try would cost the census seconds, and a thread for good
        return None

    async def _add(self, job: LiveJob) -> None:
        self.jobs[job.id] = job
        self._emit("job_started", job=job.name, pid=job.pid, uid=job.uid, may_signal=job.may_signal)
        with anyio.move_on_after(LOOK_SECONDS):
            await job.meter.measure()
        self.on_change()


def _protector(tree: Tree, protected: Mapping[int, Selector]) -> Selector | None:
    return next((protected[pid] for pid in tree.members if pid in protected), None)


def _describe(tree: Tree) -> LiveJob:
    environ: dict[str, str] = {}
    fractions: dict[str, float] = {}
    with contextlib.suppress(psutil.AccessDenied, UserError):  # a job's bad limit is no limit
        environ = tree.root.environ()
        fractions = limits.read_fractions(environ)
    return LiveJob(
        name_for(tree.root.cmdline()),
        tree,
        may_signal=False,
        uid=tree.root.uids().real,
        environ={name: value[:LONGEST_VARIABLE] for name, value in visibility.variables_in(environ).items()},
        fractions=fractions,
        under_exec=protocol.EXEC_VARIABLE in environ,
        started_dry=protocol.EXEC_VARIABLE in environ and bool(environ.get(protocol.DRY_RUN_VARIABLE)),
    )
