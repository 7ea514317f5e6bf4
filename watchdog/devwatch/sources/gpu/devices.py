"""Reads all the devices of a backend. A device that is lost stays in the list, with an unknown reading."""

import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from devwatch.model import Reading
from devwatch.sources.gpu.backends import BACKENDS, NO_ANSWER, Backend, read_device, reason_for, unidentified
from devwatch.sources.gpu.probe import ProbedDriver
from devwatch.sources.gpu.visibility import card_index
from devwatch.sources.kernel_files import ROOT

READ_ONCE_TIMEOUT = 20.0
_NOT_LISTED = "the driver no longer lists this device; look in dmesg"


class DeviceReader:
    """One backend's devices. `read` can block, and never raises."""

    def __init__(self, backend: Backend, root: Path) -> None:
        self.kind = backend.kind
        self.latest: list[Reading] = []
        self._driver = ProbedDriver(backend.kind, root) if backend.in_probe else backend.open(root)

    def read(self) -> list[Reading]:
        try:
            devices = [read_device(self.kind, self._driver, index) for index in range(self._driver.count())]
            self.latest = carry_over(self.latest, [reading for parts in devices for reading in parts])
        except Exception as error:  # noqa: BLE001 - no fault of one backend may end the watch
            self.latest = self.all_lost(reason_for(error))
        return self.latest

    def all_lost(self, reason: str) -> list[Reading]:
        return [lost(reading, reason) for reading in self.latest] or [unidentified(self.kind, 0, reason)]

    def close(self) -> None:
        if isinstance(self._driver, ProbedDriver):
            self._driver.close()


def lost(reading: Reading, reason: str | None) -> Reading:
    return replace(reading, free=None, processes=None, reason=reason)


def carry_over(before: Sequence[Reading], now: Sequence[Reading]) -> list[Reading]:
    """`now`, plus an unknown reading under the old identity of each device that has since failed or vanished."""
    pools = {reading.pool for reading in now}
    missing = [old for old in before if old.pool != old.source and old.pool not in pools]
    failures = {card_index(new): new for new in now if new.pool == new.source}
    identified = [new for new in now if new.pool != new.source]
    kept = [
        lost(old, failures[card_index(old)].reason if card_index(old) in failures else _NOT_LISTED)
        for old in missing
        if not any(_was_repartitioned(old, new) for new in identified)
    ]
    explained = set(map(card_index, kept))
    never_identified = [failure for index, failure in failures.items() if index not in explained]
    return sorted([*identified, *kept, *never_identified], key=card_index)


def _was_repartitioned(old: Reading, new: Reading) -> bool:
    """Whether `new` replaces `old` because their card was split into different slices or partitions."""
    if "." in old.source + new.source:
        return card_index(old) == card_index(new)
    return old.pool.partition("/")[0] == new.pool.partition("/")[0]


def read_devices_once(root: Path = ROOT) -> list[Reading]:
    """Reads all backends in parallel. One that has not answered by the deadline is unknown."""
    readers = [DeviceReader(backend, root) for backend in BACKENDS.values() if not backend.why_absent(root)]
    threads = [threading.Thread(target=reader.read, daemon=True) for reader in readers]
    deadline = time.monotonic() + READ_ONCE_TIMEOUT
    readings: list[Reading] = []
    try:
        for thread in threads:
            thread.start()
        for reader, thread in zip(readers, threads, strict=True):
            thread.join(max(0.0, deadline - time.monotonic()))
            readings += reader.all_lost(NO_ANSWER) if thread.is_alive() else reader.latest
    finally:
        for reader in readers:
            reader.close()
    return readings
