"""`devwatch exec`: the loop over one job, which it starts again after a rescue if asked to."""

import asyncio
import os
import time
from typing import TYPE_CHECKING, Any

import anyio

from devwatch import __version__
from devwatch.config.settings import Settings
from devwatch.config.watching import watcher_for
from devwatch.launcher.launching import Launch
from devwatch.model import Event, Level
from devwatch.outputs.log import EventLog
from devwatch.processes.job import LiveJob, name_for
from devwatch.processes.own_job import OwnJob
from devwatch.sources.gpu import visibility
from devwatch.supervisor.core import Supervisor, supervising
from devwatch.supervisor.daemon_link import DaemonLink
from devwatch.text import signal_name
from devwatch.threads import off_loop

if TYPE_CHECKING:
    from devwatch.supervisor.recording import Recorder

STOPPED_STATUS = os.EX_TEMPFAIL  # 75: a scheduler may requeue on it
SIGNAL_BLAME_SECONDS = 60.0  # a job that exits this soon after our signal was stopped by it
LAST_WORDS_SECONDS = 0.5


class Wrapper:
    def __init__(self, launch: Launch, settings: Settings, log: EventLog) -> None:
        self._launch, self._settings, self._log = launch, settings, log
        self._registry = OwnJob(log.emit, launch.address)
        self._saved_step: int | None = None
        self._died_of_memory = False
        log.listeners.append(self._hear)

    async def run(self) -> int:
        """Returns the status to exit with; a negative one is a signal to die of."""
        from devwatch.supervisor.exec_incident import ExecIncident  # the job's start does not wait for this

        launch, settings = self._launch, self._settings
        self._log.emit("started", version=__version__, pid=os.getpid(), dry_run=settings.config.dry_run)
        if launch.folder_problem:
            self._log.emit("output_unavailable", "warning", detail=launch.folder_problem)
        async with supervising(
            settings, launch.fractions, self._registry, launch.listener, self._log, whole_machine=False
        ) as supervisor:
            if watcher := watcher_for(settings, supervisor.apply, self._log.emit):
                supervisor.tasks.start_soon(watcher.run)
            incident = ExecIncident(supervisor, launch.folder)
            status = await self._run_until_done(supervisor, incident.recorder)
            await incident.conclude()
        self._log.emit("stopped", status=status)
        return status

    async def _run_until_done(self, supervisor: Supervisor, recorder: "Recorder") -> int:
        for restarts_left in range(self._launch.restarts, -1, -1):
            step_before, self._died_of_memory = self._saved_step, False
            job, status = await self._run_once(supervisor, recorder)
            if not self._launch.restarts or self._launch.relay.interrupted:
                break
            if status == 0 or not (self._died_of_memory or _was_stopped(job)):
                break
            if self._saved_step is None or self._saved_step <= (step_before or 0):
                self._give_up(
                    "this try saved no checkpoint later than the one before; does it call devwatch.resume()?"
                )
                break
            if not restarts_left:
                self._give_up("no restarts are left")
                break
            await self._registry.kill_leftovers(job)
            self._log.emit(
                "job_restarting", "warning", step=self._saved_step, restarts_left=restarts_left - 1
            )
            self._launch.start()
        return status

    async def _run_once(self, supervisor: Supervisor, recorder: "Recorder") -> tuple[LiveJob, int]:
        process, job = self._launch.process, self._describe_job()
        await self._registry.guard(job)
        self._log.emit("job_started", job=job.name, pid=job.pid, limit=job.limit)
        self._run_rules_on_sigterm(supervisor, job)
        daemon_link = DaemonLink(job, self._log.emit, lambda: supervisor.monitor.config.dry_run)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(daemon_link.run)
            returncode = await off_loop(process.wait)
            await self._hear_last_words(job, daemon_too=daemon_link.connected)
            await supervisor.responder.settle()
            while job.ending:  # noqa: ASYNC110 - at the daemon's request
                await anyio.sleep(0.02)
            tasks.cancel_scope.cancel()
        stopped = _was_stopped(job)
        recorder.note_exit(job, returncode, stopped=stopped, interrupted=self._launch.relay.interrupted)
        if stopped:
            await self._registry.kill_leftovers(job)
        self._registry.let_go()
        ending: dict[str, Any] = (
            {"signal": signal_name(-returncode) or str(-returncode)}
            if returncode < 0
            else {"code": returncode}
        )
        level: Level = "warning" if stopped or returncode else "info"
        self._log.emit("job_exited", level, job=job.name, pid=job.pid, **ending, stopped=stopped)
        return job, STOPPED_STATUS if stopped else returncode

    def _describe_job(self) -> LiveJob:
        launch = self._launch
        return LiveJob(
            name_for(launch.argv),
            self._registry.tree_of(launch.process.pid),
            may_signal=True,
            uid=os.getuid(),
            limit=launch.limit,
            environ=visibility.variables_in(os.environ),
            fractions=launch.fractions,
            no_agent_hint="it starts when Python imports torch, unless -I, -E or -S is given, or at devwatch.attach()",
        )

    async def _hear_last_words(self, job: LiveJob, *, daemon_too: bool) -> None:
        """What an agent or the daemon said just before the job died may still be unread."""
        with anyio.move_on_after(LAST_WORDS_SECONDS):
            await anyio.sleep(0.02 if daemon_too else 0)
            while job.agents:  # noqa: ASYNC110
                await anyio.sleep(0.005)

    def _run_rules_on_sigterm(self, supervisor: Supervisor, job: LiveJob) -> None:
        loop = asyncio.get_running_loop()

        def before_sigterm() -> None:
            asyncio.run_coroutine_threadsafe(
                supervisor.responder.respond_to_signal("SIGTERM", job), loop
            ).result()

        self._launch.relay.before_sigterm = before_sigterm

    def _give_up(self, why: str) -> None:
        self._log.emit("restarts_ended", "error", detail=why)

    def _hear(self, event: Event) -> None:
        if event.name == "checkpoint_saved" and isinstance(step := event.fields.get("step"), int):
            self._saved_step = step
        self._died_of_memory |= event.name == "job_error"


def _was_stopped(job: LiveJob) -> bool:
    return job.signalled_at is not None and time.monotonic() - job.signalled_at < SIGNAL_BLAME_SECONDS
