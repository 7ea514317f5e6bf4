"""Feeds samples, events, process trees and censuses into a History, from which an incident can be told."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import anyio

from devwatch import __version__
from devwatch.incidents import entries, redaction, signs
from devwatch.incidents.entries import Entry, EventEntry, ExitEntry, Header, SampleEntry
from devwatch.incidents.history import History
from devwatch.incidents.storage import RecordFile
from devwatch.model import Event, Sample
from devwatch.policy import engine
from devwatch.processes.job import LiveJob
from devwatch.sources.oom_kills import OomKills
from devwatch.supervisor.core import Supervisor
from devwatch.supervisor.process_snapshots import ProcessSnapshot
from devwatch.supervisor.tensor_snapshots import TensorSnapshots
from devwatch.threads import off_loop

if TYPE_CHECKING:
    from devwatch.incidents.verdict import Verdict

OOM_POLL_SECONDS = 5.0
JUDGING_SECONDS = 5.0
EXPLAINING_SECONDS = 1.0  # an action waits for this


@dataclass
class _Followed:
    processes: ProcessSnapshot
    short_at: float | None = None  # when it was last short of memory
    has_raised: bool = False  # a memory error


class Recorder:
    def __init__(self, supervisor: Supervisor, command: Literal["exec", "run"]) -> None:
        host = socket.gethostname()
        header = Header(
            time.monotonic(), entries.FORMAT, entries.VERSION, __version__, command, host, time.time()
        )
        self.history = History(header, supervisor.monitor.config)
        self.file: RecordFile | None = None  # follows the history
        # Called with a job and a pool, whenever devwatch acts or memory may have killed a job.
        self.on_trouble: Callable[[str | None, str | None], None] = lambda _job, _pool: None
        self._supervisor = supervisor
        self._secrets = redaction.secrets_in(os.environ)
        self._followed: dict[str, _Followed] = {}
        self._oom_kills, self._poll_due = OomKills(), 0.0
        self._subjects: dict[str, tuple[str | None, str]] = {}  # of each rule's last firing
        self._tensor_snapshots = TensorSnapshots(supervisor, self.note)
        supervisor.monitor.observers.append(self._observe)
        supervisor.log.listeners.append(self._hear)
        supervisor.responder.after_save = self._tensor_snapshots.after_save
        supervisor.responder.explain = self._explain

    def note(self, key: Hashable, entry: Entry) -> None:
        self._write(self.history.add_note(key, entry))

    def note_exit(self, job: LiveJob, status: int | None, *, stopped: bool, interrupted: bool) -> None:
        now, followed = time.monotonic(), self._follow(job)
        counter = self._oom_kills.poll(job.meter.levels, now)
        entry = ExitEntry(
            now, job.id, status, stopped, interrupted, counter, self._oom_kills.rose_at.get(counter or "")
        )
        self.note(("exit", job.id), entry)
        del self._followed[job.id]
        if followed.has_raised or signs.is_suspicious(entry, followed.short_at):
            self.on_trouble(job.id, None)

    async def judge(self, job: str | None = None, pool: str | None = None) -> "Verdict | None":
        """None after a fault of ours, which must cost neither the record nor the watch."""
        lines = self.history.lines()

        def work() -> "Verdict":
            from devwatch.incidents import record, verdict  # a healthy run never needs them

            so_far = record.parse(lines)
            so_far.is_live = True
            return verdict.judge(so_far, job, pool)

        with contextlib.suppress(Exception), anyio.move_on_after(JUDGING_SECONDS):
            return await off_loop(work)
        return None

    async def _explain(self, job: LiveJob | None, pool: str) -> str | None:
        with anyio.move_on_after(EXPLAINING_SECONDS):
            verdict = await self.judge(job.id if job else None, pool)
            return verdict.in_one_line() if verdict else None
        return None

    def _follow(self, job: LiveJob) -> _Followed:
        if job.id not in self._followed:
            self._oom_kills.poll(job.meter.levels, time.monotonic())
            self._followed[job.id] = _Followed(ProcessSnapshot(job, self._secrets, self.note))
        return self._followed[job.id]

    def _observe(self, sample: Sample, state: engine.State) -> None:
        entry = SampleEntry(sample.time, sample, {}, {})
        for job in self._supervisor.registry.jobs.values():
            followed = self._follow(job)
            entry.held[job.id] = followed.processes.held()
            if job.agents:
                entry.steps[job.id] = max(peer.steps for peer in job.agents)
            if followed.processes.begin_survey(sample.time):
                self._supervisor.tasks.start_soon(followed.processes.survey)
        if self._followed and sample.time >= self._poll_due:
            self._poll(sample.time)
        for job_id in signs.jobs_short_of_memory(sample):
            self._followed[job_id].short_at = sample.time
        monitor = self._supervisor.monitor
        self._write(self.history.add_sample(entry, monitor.config, state))

    def _write(self, lines: bytes) -> None:
        if self.file:
            self.file.append(lines)

    def _poll(self, now: float) -> None:
        jobs, self._poll_due = self._supervisor.registry.jobs, now + OOM_POLL_SECONDS
        levels = {level for job in jobs.values() for level in job.meter.levels}
        self._oom_kills.keep_only(levels)
        self._oom_kills.poll(levels, now)
        self._followed = {key: followed for key, followed in self._followed.items() if key in jobs}

    def _hear(self, event: Event) -> None:
        if event.name == "sample":
            return
        job, fields = self._supervisor.registry.job_with(event.fields.get("pid")), event.fields
        kept = redaction.redact_fields(fields, self._secrets)
        entry = EventEntry(time.monotonic(), event.name, event.level, kept, job.id if job else None)
        self._write(self.history.add_event(entry))
        if job and event.name in ("rule_fired", "job_error"):
            self._follow(job).processes.publish()
            self._follow(job).has_raised |= event.name == "job_error"
        if event.name == "rule_fired" and "pool" in fields:
            self._subjects[str(fields.get("rule"))] = entry.job, fields["pool"]
        elif event.name == "action_finished" and _is_intervention(event):
            if subject := self._subjects.get(str(fields.get("rule"))):
                self.on_trouble(*subject)
            elif job and fields.get("asked_by") == "daemon":
                self.on_trouble(job.id, None)
                if fields.get("action") == "checkpoint":
                    self._tensor_snapshots.follow(job)


def _is_intervention(event: Event) -> bool:
    """An action that was tried. So is one that only a dry run held back, or a stop that found nobody to blame."""
    action, outcome, detail = map(event.fields.get, ("action", "outcome", "detail"))
    return action != "log" and (outcome != "skipped" or detail == "dry run" or action in ("stop", "kill"))
