"""The kernel's counts of its OOM kills: the only evidence that a SIGKILL was one."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from devwatch.sources.cgroup import Level
from devwatch.sources.kernel_files import ROOT, field, read_optional


class OomKills:
    """Follows the count nearest to one job. Its cgroup may go when it dies, so those above are read too."""

    def __init__(self, root: Path = ROOT) -> None:
        self.counter: str | None = None  # a cgroup's path, or "host"
        self.rose_at: float | None = None
        self._vmstat = root / "proc/vmstat"
        self._counts: dict[str, int] = {}

    def poll(self, levels: Sequence[Level], now: float) -> None:
        counts = {level.path: level.oom_kills() for level in reversed(levels)}
        counts["host"] = field(read_optional(self._vmstat), "oom_kill")
        earlier, self._counts = self._counts, {name: n for name, n in counts.items() if n is not None}
        self.counter = next((name for name in self._counts if name in earlier), None)
        if self.counter is not None and self._counts[self.counter] > earlier[self.counter]:
            self.rose_at = now
