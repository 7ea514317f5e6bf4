"""Which processes within one job are growing, and whether they can be ended without the rest.

A job may be a shell, a sweep or a Jupyter server that runs several programs side by side.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import NamedTuple

PEAK_STEP, MOST_PEAKS = 65 / 64, 64
BASELINE_SHARE = 0.9
WORTH_SPARING = 32 << 20
FORGET_SECONDS = 20.0
# Less than half: when a lone worker copies a shared page, its parent's share grows by as much as its own.
WORKERS_SHARE = 0.4

Sizes = Mapping[int, int]  # bytes by PID


class Peaks(NamedTuple):
    highs: tuple[Sizes, ...] = ()  # each time that the sum reached a new high
    near_at: float = 0.0  # when the sum was last near the highest


class Node(NamedTuple):
    """A process and its descendants."""

    pid: int
    children: tuple[Node, ...] = ()
    is_worker: bool = False  # forked or spawned by its parent's program, or a rank that its peers need
    is_trainer: bool = False  # its children work for it
    is_python: bool = False

    def walk(self) -> list[Node]:
        return [self, *(node for child in self.children for node in child.walk())]


def record_peak(peaks: Peaks, sizes: Sizes, now: float) -> Peaks:
    """Only highs are compared, so a process whose use swings up and down shows no growth.

    But a high that is long past, or that other processes made, would hide what has grown since.
    """
    highs, total = peaks.highs, sum(sizes.values())
    highest = sum(highs[-1].values()) if highs else 0
    if total < highest * BASELINE_SHARE:
        last = highs[-1]
        turnover = sum(last.get(pid, 0) + sizes.get(pid, 0) for pid in last.keys() ^ sizes.keys())
        if now - peaks.near_at < FORGET_SECONDS and turnover < highest * (1 - BASELINE_SHARE):
            return peaks
        return Peaks((sizes,), now)
    return Peaks((*highs[1 - MOST_PEAKS :], sizes) if total > highest * PEAK_STEP else highs, now)


def growth(peaks: Peaks, sizes: Sizes) -> dict[int, int]:
    """By PID, over the last tenth of what the job holds."""
    level, oldest = sum(sizes.values()) * BASELINE_SHARE, peaks.highs[0] if peaks.highs else {}
    start = next((high for high in reversed(peaks.highs) if sum(high.values()) <= level), oldest)
    return {pid: size - start.get(pid, 0) for pid, size in sizes.items()}


def is_growth_in(workers: Set[int], grown: Sizes) -> bool:
    in_workers = sum(size for pid, size in grown.items() if pid in workers)
    return in_workers > max(0, sum(grown.values())) * WORKERS_SHARE


def to_blame(root: Node, sizes: Sizes, grown: Sizes) -> int | None:
    """The top of the innermost program that grew and has a sibling to spare. None for the whole job."""

    def total(amounts: Sizes, node: Node) -> int:
        return sum(amounts.get(member.pid, 0) for member in node.walk())

    def is_worth_sparing(node: Node) -> bool:
        return total(sizes, node) >= WORTH_SPARING or any(member.is_python for member in node.walk())

    node, chosen = root, None
    while not node.is_trainer and (programs := [child for child in node.children if not child.is_worker]):
        worst = max(programs, key=lambda program: total(grown, program))
        own_growth = total(grown, node) - sum(total(grown, program) for program in programs)
        if total(grown, worst) <= max(0, own_growth):
            break
        if any(is_worth_sparing(program) for program in programs if program is not worst):
            chosen = worst.pid
        node = worst
    return chosen
