"""How the `exec`s of one user find out that they are filling a pool together, and agree on one job to end.

Each publishes its job's shares of the pool's recent fall, in a file that it keeps locked while it lives. The
policy counts the others' shares with its own. Whoever then holds the pool's lock may end its job.
"""

import contextlib
import fcntl
import os
import socket
import tempfile
import time
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from devwatch.errors import describe
from devwatch.model import Reading
from devwatch.policy import blame
from devwatch.processes.job import LiveJob
from devwatch.supervisor.monitor import Monitor
from devwatch.threads import off_loop

EXCHANGE_SECONDS = 0.1
LOCKING_SECONDS = URGENT_SECONDS = 0.5


class PoolPeers:
    def __init__(self, tasks: TaskGroup, monitor: Monitor) -> None:
        self._tasks, self._monitor, self._emit = tasks, monitor, monitor.emit
        self._published: dict[Path, int] = {}  # open descriptors
        self._locks: dict[Path, int] = {}
        self._is_exchanging = self._has_failed = False
        self._id = os.urandom(6).hex()
        monitor.observers.append(self._observe)

    async def lock(self, pool: Reading, *, urgent: bool) -> bool:
        """False only if another `exec` has it. An urgent ending has a lock apart, so it waits for no grace period."""
        with anyio.move_on_after(LOCKING_SECONDS), self._sharing():
            return await off_loop(lambda: self._lock(_stem(pool).with_suffix(".kill" if urgent else ".stop")))
        return True  # with no folder to share, no peer's share was counted either

    def unlock(self, *, ending_since: float | None) -> None:
        """While a job is being ended the urgent lock is kept only briefly, since the pool may not last."""
        for path in list(self._locks):
            if ending_since is None or (
                path.suffix == ".kill" and time.monotonic() - ending_since > URGENT_SECONDS
            ):
                os.close(self._locks.pop(path))

    def withdraw(self) -> None:
        """The next `exec` to read the folder removes the files."""
        while self._published:
            os.close(self._published.popitem()[1])

    @contextlib.contextmanager
    def _sharing(self) -> Iterator[None]:
        """A container may have no folder to write in. That would fail ten times a second, and is logged once."""
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                self._has_failed = True
                detail = f"other execs cannot be reached: {describe(error)}"
                self._emit("internal_error", "debug", detail=detail)

    def _observe(self) -> None:
        if self._monitor.pace.pressing and not (self._is_exchanging or self._monitor.config.dry_run):
            for job in self._monitor.registry.jobs.values():
                self._is_exchanging = True
                self._tasks.start_soon(self._exchange_all, job)

    async def _exchange_all(self, job: LiveJob) -> None:
        for current in self._monitor.pace.pressing:
            reading = current.pool.reading
            if reading.kind != "job" and job.state.this_try.exit is None:
                own = blame.shares_of_fall(job.id, current.trail, current.pool.total)
                with self._sharing():
                    peers = await off_loop(partial(self._exchange, reading, own))
                    of_stretch = {reading.pool: tuple(peer.of_stretch for peer in peers)}
                    of_minute = {reading.pool: tuple(peer.of_minute for peer in peers)}
                    # New mappings, since earlier samples hold the old ones.
                    job.peer_shares = job.peer_shares | of_stretch
                    job.peer_shares_of_minute = job.peer_shares_of_minute | of_minute
        await anyio.sleep(EXCHANGE_SECONDS)
        self._is_exchanging = False

    def _lock(self, path: Path) -> bool:
        if path not in self._locks:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            if not _try_lock(descriptor, fcntl.LOCK_EX):
                os.close(descriptor)
                return False
            self._locks[path] = descriptor
        return True

    def _exchange(self, pool: Reading, taken: blame.Shares) -> tuple[blame.Shares, ...]:
        stem, shares = _stem(pool), []
        if (own := stem.with_suffix(f".{self._id}.share")) not in self._published:
            descriptor, draft = tempfile.mkstemp(dir=stem.parent)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            Path(draft).rename(own)
            self._published[own] = descriptor
        os.pwrite(self._published[own], b"%.3f %.3f" % taken, 0)
        now = os.fstat(self._published[own]).st_mtime  # by the folder's clock, which may be a file server's
        for path in set(stem.parent.glob(f"{stem.name}.*.share")) - {own}:
            with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as file:
                if _try_lock(file.fileno(), fcntl.LOCK_SH):
                    path.unlink()
                elif now - os.fstat(file.fileno()).st_mtime > blame.SHARE_LAPSES_AFTER:
                    shares.append(blame.Shares())  # it was of an earlier fall
                else:
                    shares.append(blame.Shares(*map(float, file.read().split())))
        return tuple(shares)


def _stem(pool: Reading) -> Path:
    """The folder is private, so no other user can forge a share or hold a lock."""
    folder = Path(tempfile.gettempdir(), f"devwatch-pools-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")
    return folder / f"{zlib.crc32(os.fsencode(f'{socket.gethostname()} {pool.pool} {pool.total}')):08x}"


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
