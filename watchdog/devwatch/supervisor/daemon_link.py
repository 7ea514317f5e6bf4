"""`exec`'s connection to the daemon, where it speaks for its job. The daemon's requests run through here."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict

import anyio
from anyio.abc import TaskGroup

from devwatch import protocol
from devwatch.actions import ending
from devwatch.actions.checkpoint import checkpoint
from devwatch.actions.context import ActionContext
from devwatch.config.schema import Checkpoint
from devwatch.config.units import Seconds
from devwatch.ipc.peers import Channel, DeviceFigures
from devwatch.model import Emit, Result
from devwatch.processes.job import LiveJob
from devwatch.processes.turns import Turns

RECONNECT_SECONDS = 2.0
STATE_SECONDS = 1.0


class DaemonLink:
    def __init__(self, job: LiveJob, emit: Emit, is_dry_run: Callable[[], bool]) -> None:
        self.connected = False
        self._job, self._emit, self._is_dry_run = job, emit, is_dry_run
        self._turns = job.turns = Turns()

    async def run(self) -> None:
        async with anyio.create_task_group() as actions:  # a stop goes on if the daemon does not
            while True:
                if connection := protocol.connect(protocol.daemon_addresses()):
                    self.connected = True
                    with connection:
                        await self._converse(Channel(connection), actions)
                    self.connected = False
                await anyio.sleep(RECONNECT_SECONDS)

    async def _converse(self, channel: Channel, actions: TaskGroup) -> None:
        channel.send("hello", role="exec", job_pid=self._job.pid, dry_run=self._is_dry_run())
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._report_state, channel)
            with contextlib.suppress(ValueError):
                async for message in channel.messages():
                    if message.get("type") == "signalled":
                        self._job.signalled_at = time.monotonic()
                    elif message.get("type") == "request":
                        actions.start_soon(self._serve, channel, message)
            tasks.cancel_scope.cancel()

    async def _report_state(self, channel: Channel) -> None:
        reported = None
        while True:
            agents = self._job.agents
            steps = max((peer.steps for peer in agents), default=0)
            state = {
                "dry_run": self._is_dry_run(),
                "state_bytes": self._job.state_bytes,
                "devices": _merged([figure for peer in agents for figure in peer.state.devices]),
            }
            if (bool(steps), state) != reported:  # one more step is no news to the daemon
                reported = bool(steps), state
                channel.send("state", steps=steps, **state)
            await anyio.sleep(STATE_SECONDS)

    async def _serve(self, channel: Channel, request: protocol.Message) -> None:
        job, action = self._job, request["action"]
        subject = {"action": action, "job": job.name, "pid": job.pid, "asked_by": "daemon"}
        context = ActionContext(self._emit, subject, to_be_stopped=job if request.get("stopping") else None)

        def answer(result: Result) -> None:
            channel.send("result", id=request["id"], **asdict(result))

        async def perform() -> Result:
            if job.ending:
                return Result("skipped", "the job is being ended")
            if action == "checkpoint":
                return await self._checkpoint(channel, request, context)
            return await job.ask_agents(action, request["timeout"])

        if action == "turn":  # for a signal that the daemon sends itself
            answer(await self._turns.once(request["deed"], "daemon", _go_ahead))
            return
        self._emit("action_started", **subject)
        if self._is_dry_run():
            result = Result("skipped", "dry run")
        elif action == "stop":
            answer(Result("done"))
            result = await ending.terminate(context, job, request["timeout"])
        else:
            async with _keeping_daemon_waiting(channel, request):
                # A last save must be a fresh one.
                result = await (
                    perform() if context.to_be_stopped else self._turns.once(action, "daemon", perform)
                )
        answer(result)
        self._emit("action_finished", **subject, **asdict(result))

    async def _checkpoint(
        self, channel: Channel, request: protocol.Message, context: ActionContext
    ) -> Result:
        result = await checkpoint(Checkpoint(timeout=Seconds(request["timeout"])), context, self._job)
        save = next((peer.last_save for peer in self._job.agents if peer.last_save), None)
        if save and result.outcome == "done":
            channel.send("event", event=save.event, fields=save.fields)
        return result


async def _go_ahead() -> Result:
    return Result("done")


@contextlib.asynccontextmanager
async def _keeping_daemon_waiting(channel: Channel, request: protocol.Message) -> AsyncIterator[None]:
    async def show_life() -> None:
        while True:
            await anyio.sleep(STATE_SECONDS)
            channel.send("progress", id=request["id"])

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(show_life)
        yield
        tasks.cancel_scope.cancel()


def _merged(figures: list[DeviceFigures]) -> list[DeviceFigures]:
    """One for each device, however many of the job's processes use it."""
    merged: dict[str, DeviceFigures] = {}
    for figure in figures:
        device = repr(
            [figure.get("kind"), figure.get("uuid") or [figure.get("index"), figure.get("environ")]]
        )
        if other := merged.get(device):
            other["reserved"] = other.get("reserved", 0) + figure.get("reserved", 0)
            other["allocated"] = other.get("allocated", 0) + figure.get("allocated", 0)
            other["retries"] = (other.get("retries") or 0) + (figure.get("retries") or 0)
        else:
            merged[device] = figure.copy()
    return list(merged.values())
