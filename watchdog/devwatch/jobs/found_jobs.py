"""The roster of `run`: jobs that [[job]] selects, which may be signalled, and jobs that announce themselves."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import anyio
import psutil

from devwatch import limits
from devwatch.config.schema import Selector
from devwatch.errors import UserError
from devwatch.jobs import processes
from devwatch.jobs.live import LiveJob, name_for
from devwatch.jobs.peers import Peer, Report
from devwatch.jobs.roster import Roster
from devwatch.jobs.selecting import selector_for
from devwatch.jobs.tree import Tree
from devwatch.model import Emit
from devwatch.sources import visibility
from devwatch.threads import off_loop

# A process can exec or be moved at any time, but mostly does while young. The others are looked at in turn.
YOUNG_SECONDS = 3.0
OLD_PER_CENSUS = 16
LOOK_SECONDS = 2.0  # a process stuck in the kernel blocks whoever reads its command line


class FoundJobs(Roster):
    def __init__(self, emit: Emit, selectors: Sequence[Selector]) -> None:
        super().__init__(emit)
        self.status_for: Callable[[int], dict[str, Any]] = lambda _uid: {}
        self._selectors = selectors
        self._unexamined: list[int] = []
        self._examine_all = True
        self._examining: int | None = None
        self._unreadable: set[int] = set()
        self._peers: dict[Peer, psutil.Process] = {}  # with the process that each speaks for

    def select(self, selectors: Sequence[Selector]) -> None:
        if selectors != self._selectors:
            self._selectors, self._examine_all = selectors, True
            for job in self.jobs.values():
                job.may_signal = False  # until the census has seen that it is still selected
            self.prompt()

    async def admit(self, peer: Peer) -> bool:
        if peer.hello.role == "client":
            peer.channel.send("status", **self.status_for(peer.uid))
            return False
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(peer.hello.job_pid if peer.hello.role == "exec" else peer.pid)
            is_own = process.pid == peer.pid or process.ppid() == peer.pid
            if peer.pid and is_own and peer.uid in (0, process.uids().effective):
                self._peers[peer] = process
                self.prompt()
                return True
        return False

    def dismiss(self, peer: Peer) -> None:
        super().dismiss(peer)
        self._peers.pop(peer, None)

    def hear(self, peer: Peer, report: Report) -> None:
        """A job is not let write to the daemon's log, beyond saying where its checkpoint is."""
        job = next((job for job in self.jobs.values() if peer in job.agents), None)
        if job and job.saving and report.event == "checkpoint_saved":
            fields = {key: report.fields.get(key) for key in ("path", "step", "exact")}
            self._emit("checkpoint_saved", job=job.name, pid=peer.pid, **fields)

    async def _take_census(self) -> None:
        if not (self._selectors or self._peers or self.jobs):
            return
        await self._table.scan()
        for job in list(self.jobs.values()):
            job.tree.refresh()
            if job.ending is None and not processes.is_alive(job.tree.root):
                self._emit("job_exited", job=job.name, pid=job.pid)
                del self.jobs[job.id]
        await self._find_selected()
        await self._seat_peers()
        for job in [job for job in self.jobs.values() if not (job.may_signal or job.agents or job.ending)]:
            if processes.is_alive(job.tree.root) and not self._examine_all:
                self._emit("job_released", job=job.name, pid=job.pid)
                del self.jobs[job.id]

    async def _find_selected(self) -> None:
        examine_all, selectors = self._examine_all, self._selectors
        candidates, found = self._candidates() if selectors else [], []
        with anyio.move_on_after(LOOK_SECONDS + len(candidates) / 1000) as looking:
            found = await off_loop(lambda: self._roots_among(candidates)) if candidates else []
        if looking.cancelled_caught and self._examining:
            self._unreadable.add(self._examining)
        elif selectors is self._selectors:
            self._examine_all &= not examine_all
            for process, selector in found:
                await self._take_up(process, selector)

    def _candidates(self) -> list[int]:
        first_seen, now = self._table.first_seen, time.monotonic()
        self._unreadable &= first_seen.keys()
        if self._examine_all:
            chosen = set(first_seen)
        else:
            self._unexamined = self._unexamined or list(first_seen)
            count = OLD_PER_CENSUS * (10 if self._hurried else 1)
            chosen = set(self._unexamined[-count:])
            del self._unexamined[-count:]
            for pid in reversed(first_seen):
                if now - first_seen[pid] > YOUNG_SECONDS:
                    break
                chosen.add(pid)
        taken = {pid for job in self.jobs.values() if job.may_signal for pid in job.tree.members}
        return list(chosen - taken - self._unreadable)

    def _roots_among(self, candidates: list[int]) -> list[tuple[psutil.Process, Selector]]:
        """The topmost selected process above each selected candidate: loader workers look like their trainer."""
        exempt = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())} | self._unreadable
        verdicts: dict[int, tuple[psutil.Process, Selector] | None] = {}

        def examine(pid: int) -> tuple[psutil.Process, Selector] | None:
            if pid not in verdicts:
                self._examining, verdicts[pid] = pid, None
                is_ours = pid in exempt or os.getpid() in self._table.ancestors(pid)
                with contextlib.suppress(psutil.Error):
                    if not is_ours and (
                        selector := selector_for(process := psutil.Process(pid), self._selectors)
                    ):
                        verdicts[pid] = process, selector
            return verdicts[pid]

        roots = {}
        for pid in filter(examine, candidates):
            lineage = [*reversed(list(self._table.ancestors(pid))), pid]
            process, selector = next(filter(None, map(examine, lineage)))
            roots[process.pid] = process, selector
        return list(roots.values())

    async def _take_up(self, process: psutil.Process, selector: Selector) -> None:
        job = next((job for job in self.jobs.values() if job.tree.root == process), None)
        if job is not None:
            job.name, job.may_signal = selector.name, True
        elif job := await self._add(process, selector.name, may_signal=True):
            # A job that only announced itself gives way to a selected one with the same processes.
            for other in [other for other in self.jobs.values() if other is not job and other.ending is None]:
                if other.tree.members.keys() & job.tree.members.keys():
                    del self.jobs[other.id]

    async def _seat_peers(self) -> None:
        seated = {peer for job in self.jobs.values() for peer in job.agents}
        for peer, process in [item for item in self._peers.items() if item[0] not in seated]:
            job = self._job_around(process.pid, peer.uid) or await self._add(process, None, may_signal=False)
            if job and peer.connected:
                job.agents.append(peer)

    def _job_around(self, pid: int, uid: int) -> LiveJob | None:
        """The job that holds a process, else one that it started, as a launch script does."""
        holding = (job for job in self.jobs.values() if pid in job.tree.members)
        started = (
            job for job in self.jobs.values() if job.uid == uid and pid in self._table.ancestors(job.pid)
        )
        return next(holding, None) or next(started, None)

    async def _add(self, process: psutil.Process, name: str | None, *, may_signal: bool) -> LiveJob | None:
        with contextlib.suppress(psutil.Error), anyio.move_on_after(LOOK_SECONDS):
            tree = Tree(process, self._table)
            tree.refresh()
            job = await off_loop(lambda: _describe(tree, name, may_signal=may_signal))
            if processes.is_alive(process):
                self.jobs[job.id] = job
                self._emit("job_started", job=job.name, pid=job.pid, may_signal=may_signal)
                await job.measure()
                self.on_change()
                return job
        return None


def _describe(tree: Tree, name: str | None, *, may_signal: bool) -> LiveJob:
    environ: dict[str, str] = {}
    fractions: dict[str, float] = {}
    with contextlib.suppress(psutil.AccessDenied, UserError):  # a job's bad limit is no limit
        environ = tree.root.environ()
        fractions = limits.read_fractions(environ)
    return LiveJob(
        name or name_for(tree.root.cmdline()),
        tree,
        may_signal,
        tree.root.uids().real,
        environ={key: environ[key] for key in visibility.VARIABLES if key in environ},
        fractions=fractions,
    )
