"""Reading the same kernel files again and again through descriptors that stay open.

Opening one costs more than reading it, and needs a descriptor and kernel memory, which a shortage may not have.
"""

from __future__ import annotations

import contextlib
import os

from devwatch.sources.kernel_files import ShortFiles, from_start

MOST_KEPT = 128  # the daemon's connections may take 768 of the usual 1,024 descriptors


class KeptFiles(ShortFiles):
    """For one thread. The kernel writes such a file afresh for each read from its start."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}
        self._unused: set[str] = set()

    def read(self, path: str) -> bytes:
        self._unused.discard(path)
        if path in self._descriptors:
            with contextlib.suppress(OSError):
                return from_start(self._descriptors[path])
            # Its cgroup or process is gone, and another may have the name.
            os.close(self._descriptors.pop(path))
        if len(self._descriptors) >= MOST_KEPT:
            return super().read(path)
        self._descriptors[path] = os.open(path, os.O_RDONLY)
        return from_start(self._descriptors[path])

    def close_unused(self) -> None:
        """Those that have not been read since the last call."""
        for path in self._unused:
            os.close(self._descriptors.pop(path))
        self._unused = set(self._descriptors)
