"""Keeps the devices' latest readings at hand, so that no driver is ever on the sampling path."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import anyio

from devwatch.model import Reading
from devwatch.sources.gpu.backends import BACKENDS, NO_ANSWER, Backend
from devwatch.sources.gpu.devices import DeviceReader, lost
from devwatch.sources.kernel_files import ROOT
from devwatch.supervisor.nap import Nap
from devwatch.threads import off_loop

LOOK_AGAIN_SECONDS = 30.0  # a driver may load after devwatch starts
SHORTEST_GAP_SECONDS = 0.1  # drivers take locks that the job needs too
STALE_SECONDS = 5.0  # longer than a probe may spend on one hung device, so the others do not flicker
REFRESH_SECONDS = 1.0


class Devices:
    def __init__(self, root: Path = ROOT) -> None:
        self._root = root
        self._watches: dict[str, _Watch] = {}
        self._watches |= self._new_watches()

    @property
    def present(self) -> bool:
        return bool(self._watches)

    async def run(self, interval: Callable[[], float]) -> None:
        """Polls each backend in a task of its own, for ever."""
        running: set[str] = set()
        async with anyio.create_task_group() as tasks:
            while True:
                for kind in self._watches.keys() - running:
                    running.add(kind)
                    tasks.start_soon(self._watches[kind].run, interval)
                await anyio.sleep(LOOK_AGAIN_SECONDS)
                self._watches |= await off_loop(self._new_watches)

    def readings(self) -> list[Reading]:
        return [reading for watch in self._watches.values() for reading in watch.readings()]

    async def refresh(self) -> None:
        """Afterwards every reading was either begun since this call or is unknown."""
        async with anyio.create_task_group() as tasks:
            for watch in self._watches.values():
                tasks.start_soon(watch.refresh)

    def _new_watches(self) -> dict[str, _Watch]:
        return {
            kind: _Watch(backend, self._root)
            for kind, backend in BACKENDS.items()
            if kind not in self._watches and not backend.why_absent(self._root)
        }


class _Watch:
    def __init__(self, backend: Backend, root: Path) -> None:
        self._reader = DeviceReader(backend, root)
        self._latest: list[Reading] = []
        self._stale_at = 0.0
        self._requests: list[anyio.Event] = []
        self._nap = Nap()

    async def run(self, interval: Callable[[], float]) -> None:
        try:
            while True:
                requests, self._requests = self._requests, []
                self._latest = await off_loop(self._reader.read)
                gap = max(interval(), SHORTEST_GAP_SECONDS)
                self._stale_at = time.monotonic() + gap + STALE_SECONDS
                for request in requests:
                    request.set()
                await self._nap.take(0 if self._requests else gap)
        finally:
            self._reader.close()

    def readings(self) -> list[Reading]:
        if time.monotonic() < self._stale_at:
            return self._latest
        return [lost(reading, reading.reason or NO_ANSWER) for reading in self._latest]

    async def refresh(self) -> None:
        if self._latest and all(reading.free is None for reading in self.readings()):
            return  # nothing to confirm, and a driver that hangs must not hold up the others
        request = anyio.Event()
        self._requests.append(request)
        self._nap.end()
        with anyio.move_on_after(REFRESH_SECONDS):
            await request.wait()
            return
        self._stale_at = 0.0
