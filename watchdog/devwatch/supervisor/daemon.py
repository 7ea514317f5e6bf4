"""`devwatch run`: the loop over whichever jobs are selected or announce themselves."""

import os
import signal
import socket
from collections.abc import Mapping

import anyio

from devwatch import __version__
from devwatch.config.settings import Settings
from devwatch.config.watching import watcher_for
from devwatch.outputs.log import EventLog
from devwatch.outputs.status import StatusView
from devwatch.outputs.systemd import Notifier
from devwatch.processes.found_jobs import FoundJobs
from devwatch.supervisor.core import supervising
from devwatch.supervisor.daemon_incidents import DaemonIncidents


async def run_daemon(
    settings: Settings,
    fractions: Mapping[str, float],
    listener: socket.socket,
    log: EventLog,
    output_dir: str | None,
) -> None:
    registry, systemd = FoundJobs(log.emit, settings.config.jobs), Notifier(os.environ)
    board = StatusView(registry)
    log.listeners.append(board.hear)
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with supervising(
            settings, fractions, registry, listener, log, whole_machine=True
        ) as supervisor:
            monitor, incidents = supervisor.monitor, DaemonIncidents(supervisor, output_dir)
            monitor.longest_gap = systemd.ping_seconds
            monitor.observers.append(lambda sample, _state: systemd.sampled(sample.time))
            monitor.observers.append(board.observe)
            registry.status_for = lambda uid: board.as_seen_by(uid) | {"dry_run": monitor.config.dry_run}
            if watcher := watcher_for(settings, supervisor.apply, log.emit, notified=True):
                supervisor.tasks.start_soon(watcher.run)
            log.emit(
                "started",
                version=__version__,
                pid=os.getpid(),
                config=settings.path and str(settings.path),
                socket=listener.getsockname(),
                rules=len(settings.config.rules),
                dry_run=settings.config.dry_run,
            )
            async for number in signals:
                if number != signal.SIGHUP:
                    break
                if watcher:
                    supervisor.tasks.start_soon(watcher.reload)
            systemd.send("STOPPING=1")
            await incidents.finish()
    log.emit("stopped")
