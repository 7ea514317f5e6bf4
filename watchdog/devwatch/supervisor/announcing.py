"""`exec`'s connection to the daemon, where it speaks for its job. The daemon's requests run through here."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import anyio
from anyio.abc import TaskGroup

from devwatch import protocol
from devwatch.actions import ending
from devwatch.actions.checkpoint import checkpoint
from devwatch.actions.situation import Situation
from devwatch.config.schema import Checkpoint
from devwatch.config.units import Seconds
from devwatch.jobs.live import LiveJob
from devwatch.jobs.peers import Channel
from devwatch.model import Emit, Result

RECONNECT_SECONDS = 2.0
STATE_SECONDS = 1.0


class Announcer:
    def __init__(self, job: LiveJob, emit: Emit, is_dry_run: Callable[[], bool]) -> None:
        self.connected = False
        self._job, self._emit, self._is_dry_run = job, emit, is_dry_run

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
            state = {
                "steps": max((peer.steps for peer in agents), default=0),
                "state_bytes": self._job.state_bytes,
                "devices": [figure for peer in agents for figure in peer.state.devices],
            }
            if state != reported:
                channel.send("state", **(reported := state))
            await anyio.sleep(STATE_SECONDS)

    async def _serve(self, channel: Channel, request: protocol.Message) -> None:
        job, action, timeout = self._job, request["action"], request["timeout"]
        subject = {"action": action, "job": job.name, "pid": job.pid, "asked_by": "daemon"}
        situation = Situation(self._emit, subject, to_be_stopped=job if request.get("stopping") else None)

        def answer(result: Result) -> None:
            channel.send("result", id=request["id"], **asdict(result))

        self._emit("action_started", **subject)
        if self._is_dry_run():
            result = Result("skipped", "dry run")
        elif action == "stop":
            answer(Result("done"))
            result = await ending.terminate(situation, job, timeout)
        elif action == "checkpoint":
            result = await self._checkpoint(
                channel, request["id"], Checkpoint(timeout=Seconds(timeout)), situation
            )
        else:
            result = await job.ask_agents(action, timeout)
        answer(result)
        self._emit("action_finished", **subject, **asdict(result))

    async def _checkpoint(
        self, channel: Channel, request_id: Any, action: Checkpoint, situation: Situation
    ) -> Result:
        async def keep_daemon_waiting() -> None:
            while True:
                await anyio.sleep(STATE_SECONDS)
                channel.send("progress", id=request_id)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep_daemon_waiting)
            result = await checkpoint(action, situation, self._job)
            tasks.cancel_scope.cancel()
        return result
