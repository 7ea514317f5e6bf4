"""Finds the process most likely to be filling a pool when no job is. It is only reported, never signalled."""

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

import psutil

from devwatch.model import Reading
from devwatch.sources import cgroup
from devwatch.sources.job import holding_of
from devwatch.sources.shm_share import writable_files

_GROWTH_INTERVAL = 0.2
_CANDIDATES = 20
_NOTABLE_GROWTH, _NOTABLE_SIZE = 8 << 20, 64 << 20
_NOTABLE_SHARE = 1 / 20  # of a small pool
_YOUNG_SECONDS = 60


class Consumer(NamedTuple):
    pid: int
    name: str
    size: int


def find_consumer(reading: Reading, besides: Collection[int]) -> Consumer | None:
    """Prefers a process that is growing, then a large one that has just started, then the largest. Blocks."""
    pids = set(reading.processes or () if reading.is_device else psutil.pids()) - {*besides, os.getpid()}
    if reading.kind == "cgroup":
        pids = {pid for pid in pids if _is_within(pid, reading.pool)}
    sizes = {pid: size for pid in pids if (size := _size(pid, reading))}
    time.sleep(_GROWTH_INTERVAL)
    ranked = []
    for pid in sorted(sizes, key=sizes.__getitem__)[-_CANDIDATES:]:
        with contextlib.suppress(psutil.Error):
            process, size = psutil.Process(pid), _size(pid, reading)
            growth = size - sizes[pid] if size - sizes[pid] >= _NOTABLE_GROWTH else 0
            young = size >= _NOTABLE_SIZE and time.time() - process.create_time() < _YOUNG_SECONDS
            if growth or size >= min(_NOTABLE_SIZE, (reading.total or 0) * _NOTABLE_SHARE):
                ranked.append(((growth, young, size), Consumer(pid, process.name(), size)))
    return max(ranked)[1] if ranked else None


def _size(pid: int, reading: Reading) -> int:
    if reading.is_device:
        return (reading.processes or {}).get(pid) or 0
    if reading.kind == "shm":
        major, minor = map(int, reading.pool.split(":")[1:])
        return sum(writable_files(pid, os.makedev(major, minor)).values())
    return holding.total if (holding := holding_of(pid)) else 0


def _is_within(pid: int, path: str) -> bool:
    membership = cgroup.path_of(pid)
    return membership is not None and PurePosixPath(membership[1]).is_relative_to(path)
