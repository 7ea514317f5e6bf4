"""The check between a decision and the end of a job: fresh figures must show the same thing again."""

import time

import anyio

from devwatch.model import Decision
from devwatch.policy import engine
from devwatch.processes.job import LiveJob
from devwatch.processes.registry import JobRegistry
from devwatch.supervisor.devices import Devices
from devwatch.supervisor.monitor import Monitor

MEASURING_SECONDS = 30.0  # a terabyte's pages take ten
SHARE_OF_TIME_LEFT = 1 / 8


class SecondLook:
    def __init__(self, monitor: Monitor, registry: JobRegistry, devices: Devices) -> None:
        self._monitor, self._registry, self._devices = monitor, registry, devices

    async def objection(self, decision: Decision, job: LiveJob, urgent: bool) -> str | None:
        """Why the job may not be ended now, or None."""
        began = time.monotonic()
        if decision.reading.is_device:
            await self._devices.refresh()
        elif not await self._measure(decision, job):
            return "the job's memory could not be measured"
        self._monitor.look_afresh()
        if job.id not in self._registry.jobs:
            return "the job has exited"
        if other := self._being_ended(decision, job, urgent):
            return f"{other.name} is being ended first, and its memory has yet to come back"
        return engine.doubt(self._monitor.state, decision, job.id, since=began)

    async def _measure(self, decision: Decision, job: LiveJob) -> bool:
        """False if the line rests on a sum over processes that could not be measured again."""
        if len(job.tree.members) == 1 and not job.memory.in_shm:
            return True  # every sample reads one process exactly
        rule = next((rule for rule in self._monitor.config.rules if rule.name == decision.rule), None)
        rests_on_sum = decision.reading.kind == "job" or (rule is not None and rule.job_over_limit)
        patience = MEASURING_SECONDS
        if not rests_on_sum:  # the kernel's own figure shows the line crossed, and the kernel will not wait
            patience = (
                1.0 if decision.seconds_left is None else min(1.0, decision.seconds_left * SHARE_OF_TIME_LEFT)
            )
        with anyio.move_on_after(patience):
            while not await job.meter.measure():
                pass
            return True
        return not rests_on_sum

    def _being_ended(self, decision: Decision, job: LiveJob, urgent: bool) -> LiveJob | None:
        in_pool = {view.id for view in self._monitor.sample.jobs if decision.reading.pool in view.use}
        blocking = ("kill",) if urgent else ("kill", "stop")
        others = (other for other in self._registry.jobs.values() if other is not job and other.id in in_pool)
        return next((other for other in others if other.ending in blocking), None)
