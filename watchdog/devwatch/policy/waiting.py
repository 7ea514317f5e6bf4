"""Whether a job whose workers are paused is waiting for one of them."""

from collections.abc import Mapping, Set
from typing import NamedTuple

IDLE_SHARE = 1 / 10  # of a core
SAVING_BYTES_PER_SECOND = 256 << 10  # a log is written more slowly than this


class Activity(NamedTuple):
    """A process's counters at one moment."""

    cpu_seconds: float
    written_bytes: int
    waits_for_disk: bool


def is_waiting(
    before: Mapping[int, Activity], now: Mapping[int, Activity], ranks: Set[int], seconds: float
) -> bool:
    """One idle rank is enough, since the others spin while they wait for it in a GPU collective.

    But ranks are also idle while one of them writes the checkpoint, and then no batch is needed.
    """
    pids = before.keys() & now.keys()
    written = sum(now[pid].written_bytes - before[pid].written_bytes for pid in pids)
    if written > SAVING_BYTES_PER_SECOND * seconds or any(now[pid].waits_for_disk for pid in pids):
        return False
    used = [now[pid].cpu_seconds - before[pid].cpu_seconds for pid in (pids & ranks or pids)]
    return min(used, default=0.0) <= IDLE_SHARE * seconds
