"""Wires the parts that `run` and `exec` share, and owns their tasks."""

import contextlib
import socket
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from devwatch.config.schema import Config
from devwatch.config.settings import Settings
from devwatch.ipc import server
from devwatch.outputs.log import EventLog
from devwatch.outputs.metrics import Metrics
from devwatch.outputs.scraping import MetricsServer
from devwatch.policy import pacing
from devwatch.processes.registry import JobRegistry
from devwatch.supervisor.devices import Devices
from devwatch.supervisor.monitor import Monitor
from devwatch.supervisor.residency import lock_pages
from devwatch.supervisor.responder import Responder
from devwatch.supervisor.sampler import Sampler
from devwatch.supervisor.second_look import SecondLook


@dataclass
class Supervisor:
    tasks: TaskGroup
    monitor: Monitor
    responder: Responder
    log: EventLog
    registry: JobRegistry
    metrics: MetricsServer

    def apply(self, config: Config) -> None:
        """One assignment between two samples, so no sample sees half of a reload."""
        self.monitor.config = self.log.config = config
        self.registry.select(config.jobs)
        self.metrics.follow(config)
        self.monitor.wake()


@contextlib.asynccontextmanager
async def supervising(
    settings: Settings,
    fractions: Mapping[str, float],
    registry: JobRegistry,
    listener: socket.socket,
    log: EventLog,
    *,
    whole_machine: bool,
) -> AsyncIterator[Supervisor]:
    devices = Devices()
    monitor = Monitor(
        settings.config, Sampler(devices, fractions, whole_machine=whole_machine), registry, log.emit
    )
    metrics = Metrics(settings.config)
    monitor.observers.append(
        lambda sample, state: metrics.observe(monitor.config, sample, state, monitor.lag)
    )
    log.listeners.append(metrics.hear)
    metrics_server = MetricsServer(metrics, settings.config, log.emit)

    def on_refusal(pid: int, uid: int, why: str) -> None:
        if whole_machine:  # under `exec`, the log is the job's terminal
            log.emit("peer_refused", peer_pid=pid, uid=uid, detail=why)

    async with anyio.create_task_group() as tasks:
        responder = Responder(tasks, monitor, registry, SecondLook(monitor, registry, devices), log)
        monitor.on_decision, registry.on_change = responder.respond, monitor.wake
        tasks.start_soon(monitor.run)
        tasks.start_soon(registry.run)
        tasks.start_soon(
            devices.run, lambda: max(monitor.pace.gap, min(monitor.config.interval, pacing.UNHURRIED_GAP))
        )
        tasks.start_soon(server.serve, listener, registry, on_refusal)
        tasks.start_soon(metrics_server.run)
        lock_pages()
        yield Supervisor(tasks, monitor, responder, log, registry, metrics_server)
        tasks.cancel_scope.cancel()
