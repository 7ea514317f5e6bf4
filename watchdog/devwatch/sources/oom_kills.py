"""The kernel's counts of its OOM kills: the only evidence that a SIGKILL was one."""

from collections.abc import Collection
from pathlib import Path

from devwatch.sources.cgroup import Level
from devwatch.sources.kernel_files import ROOT, field, read_optional


class OomKills:
    """A counter is named by its cgroup's path, or "host"."""

    def __init__(self, root: Path = ROOT) -> None:
        self.rose_at: dict[str, float] = {}
        self._vmstat = root / "proc/vmstat"
        self._counts: dict[str, int] = {}

    def poll(self, levels: Collection[Level], now: float) -> str | None:
        """Updates `rose_at`, and returns the name of the innermost counter that was read both now and before.

        That need not be the job's own cgroup, which may be removed when the job dies.
        """
        counts = {"host": field(read_optional(self._vmstat), "oom_kill")}
        counts |= {level.path: level.oom_kills() for level in levels}
        innermost = None
        for name, count in counts.items():
            if count is not None:
                innermost = name if name in self._counts else innermost
                if count > self._counts.get(name, count):
                    self.rose_at[name] = now
                self._counts[name] = count
        return innermost

    def keep_only(self, levels: Collection[Level]) -> None:
        for name in self._counts.keys() - {"host", *(level.path for level in levels)}:
            del self._counts[name]
            self.rose_at.pop(name, None)
