"""Carries exit notes between the lifecycle and the output folder, for a job that has ranks on other nodes."""

import functools

import anyio

from devwatch.config.schema import Stop
from devwatch.launcher.exit_notes import ExitNotes
from devwatch.launcher.launching import Launch
from devwatch.policy import messages as m
from devwatch.policy.lifecycle import waits_for_nodes
from devwatch.processes.job import LiveJob
from devwatch.processes.program import program_at
from devwatch.supervisor.core import Supervisor
from devwatch.supervisor.responder import Response
from devwatch.threads import off_loop

WATCH_SECONDS = 1.0  # between two looks while the job runs
WAIT_SECONDS = 0.2  # and after it has exited
DISK_SECONDS = 10.0  # after which a call to the filesystem is abandoned


class OtherNodes:
    def __init__(self, launch: Launch, supervisor: Supervisor) -> None:
        self._launch, self._supervisor = launch, supervisor
        self._left: set[str] = set()  # attempts. A store that outlives our job gives its next try the same id

    async def watch(self, job: LiveJob) -> None:
        """Ranks that have lost a peer may hang instead of failing, as NCCL's do."""
        while self._launch.restarts:
            await anyio.sleep(WATCH_SECONDS)
            if notes := self._notes(job):
                read = m.NotesRead(await off_loop(notes.read_others))
                if self._supervisor.executor.post(job, read):  # the only command is StopWithNodes
                    program = program_at(job)
                    response = Response(None, {}, [job], program, asked_by="node")
                    await self._supervisor.responder.perform(Stop(), response, program)

    async def agree(self, job: LiveJob, note: m.ExitNote) -> m.Restart | m.Exit:
        """Publishes this node's note, and reads the others' until the lifecycle has decided."""
        relay, executor, commands = self._launch.relay, self._supervisor.executor, list[m.Command]()
        if (notes := self._notes(job)) is None:
            commands = executor.post(job, m.NotesRead((), relay.interrupted, is_last=True))
        else:
            with anyio.move_on_after(DISK_SECONDS):
                await off_loop(functools.partial(notes.write, note))
            while not commands:
                others: tuple[m.ExitNote, ...] = ()
                with anyio.move_on_after(DISK_SECONDS):
                    others = await off_loop(notes.read_others)
                commands = executor.post(job, m.NotesRead(others, relay.interrupted))
                await anyio.sleep(0 if commands else WAIT_SECONDS)
            with anyio.move_on_after(DISK_SECONDS):
                # A node that is rescued later must not count on this one.
                if isinstance(commands[-1], m.Exit):
                    await off_loop(functools.partial(notes.write, note._replace(can_restart=False)))
                await off_loop(notes.leave)
        assert job.state.attempt
        self._left.add(job.state.attempt.id)
        assert isinstance(commands[-1], m.Restart | m.Exit)
        return commands[-1]

    def _notes(self, job: LiveJob) -> ExitNotes | None:
        attempt, folder = job.state.attempt, self._launch.folder
        if attempt and folder and waits_for_nodes(job.state) and attempt.id not in self._left:
            return ExitNotes(folder.parent, attempt)
        return None
