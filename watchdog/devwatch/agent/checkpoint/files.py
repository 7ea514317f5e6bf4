"""Writing big files when memory is nearly gone: no copy of the data, and only a few dirty pages."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from devwatch.agent import devices

DIRTY_BYTES = 8 << 20  # written pages count against a cgroup until they are on disk

OnWritten = Callable[[int], None]


class UncachedFile(io.FileIO):
    """A new private file that is flushed, and dropped from the page cache, as it grows.

    torch's writer turns an error into a riddle about file positions, so the first one waits for `close`.
    """

    def __init__(self, path: Path | str, on_written: OnWritten) -> None:
        super().__init__(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600))
        self._on_written = on_written
        self._dirty = 0
        self._error: BaseException | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B") if len(data) else memoryview(b"")
        size = len(rest)
        try:
            while rest and self._error is None:
                written = super().write(rest[: DIRTY_BYTES - self._dirty])
                rest, self._dirty = rest[written:], self._dirty + written
                if self._dirty == DIRTY_BYTES:
                    self._settle()
        except BaseException as error:  # noqa: BLE001 - raised by close
            self._error = error
        return size

    def close(self) -> None:
        if self.closed:
            return
        try:
            if self._error is not None:
                raise self._error
            self._settle()
        finally:
            super().close()

    def _settle(self) -> None:
        os.fsync(self.fileno())
        if sys.platform == "linux":
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        written, self._dirty = self._dirty, 0
        self._on_written(written)


def write(state: object, path: Path, on_written: OnWritten) -> None:
    with UncachedFile(path, on_written) as file:
        if devices.initialised():
            from devwatch.agent.checkpoint import streaming

            streaming.save(state, file)
        else:
            sys.modules["torch"].save(state, file)


def read(path: Path) -> Any:
    """Maps the file, so that its tensors are not all in memory beside the job's own."""
    return sys.modules["torch"].load(path, map_location="cpu", weights_only=True, mmap=True)


def rename_durably(source: Path, target: Path) -> None:
    source.rename(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
