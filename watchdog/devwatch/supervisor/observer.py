"""What `top` shows where no daemon runs: the same sampling and the same policy, with nobody to act on them."""

import os
import time
from collections.abc import Mapping
from typing import Any

import anyio
from anyio.abc import TaskStatus

from devwatch.config.schema import Config, Selector
from devwatch.config.values import Pattern
from devwatch.model import Decision, Event, Level
from devwatch.outputs.status import StatusView
from devwatch.processes.found_jobs import FoundJobs
from devwatch.supervisor.devices import Devices
from devwatch.supervisor.monitor import Monitor
from devwatch.supervisor.sampler import Sampler

PYTHON_PROGRAMS = Selector(name="", command=Pattern("(?i)python|torchrun"))


class Observer:
    def __init__(self, config: Config, fractions: Mapping[str, float]) -> None:
        self._registry = FoundJobs(self._emit, config.jobs or (PYTHON_PROGRAMS,))
        self._board, self._devices = StatusView(self._registry), Devices()
        sampler = Sampler(self._devices, fractions, whole_machine=True)
        self._monitor = Monitor(config, sampler, self._registry, self._emit)
        self._monitor.observers.append(self._board.observe)
        self._monitor.on_decision = self._note

    async def run(self, *, task_status: TaskStatus[anyio.CancelScope]) -> None:
        """Has started once the jobs and the devices have been read. Hands back the scope that ends it."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._registry.run)
            tasks.start_soon(self._devices.run, lambda: self._monitor.config.interval)
            await self._devices.refresh()
            await self._registry.counted.wait()
            task_status.started(tasks.cancel_scope)
            await self._monitor.run()

    def view(self) -> dict[str, Any]:
        self._monitor.look()
        view = self._board.as_seen_by(os.geteuid())
        return view | {"jobs": [job | {"may_signal": False, "protected": False} for job in view["jobs"]]}

    def _note(self, decision: Decision) -> None:
        name = "rule_would_fire" if decision.change == "fired" else "rule_cleared"
        culprit = self._registry.jobs.get(decision.culprit or "")
        about = {"job": culprit.name, "pid": culprit.pid} if culprit else {}
        self._emit(name, "warning", rule=decision.rule, source=decision.reading.source, **about)

    def _emit(self, event: str, level: Level = "info", /, **fields: Any) -> None:
        if event != "job_started" or self._registry.counted.is_set():  # the first jobs were there before us
            self._board.hear(Event(time.time(), level, event, fields))
