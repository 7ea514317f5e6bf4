"""Hot reload.

A thread looks at whatever file the path leads to now. That sees a save by rename, a swapped symlink anywhere on
the way and a change over NFS alike. Where inotify tells it when to look, it sleeps for longer.
A change only prompts a read: the bytes decide.
"""

import contextlib
import fcntl
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio

from devwatch.config import loading
from devwatch.config.inotify import alarm_for
from devwatch.config.schema import Config
from devwatch.config.settings import Settings
from devwatch.errors import UserError
from devwatch.model import Emit
from devwatch.threads import off_loop

LOOK_SECONDS = 0.7  # with the settling, a save takes effect within a second
NOTIFIED_LOOK_SECONDS = 10.0  # for what inotify does not see, such as a new mount
SETTLE_SECONDS = 0.1  # a file must stand still this long
WRITER_PATIENCE_SECONDS = 10.0  # NFS always claims that there is a writer


class ConfigWatcher:
    def __init__(
        self, path: Path, settings: Settings, apply: Callable[[Config], None], emit: Emit, *, notified: bool
    ) -> None:
        self._notified = notified
        self._path = path.absolute()
        self._seen: bytes | str = settings.content  # the last bytes read, or why there were none
        self._overrides = settings.overrides
        self._apply = apply
        self._emit = emit
        self._reloading = anyio.Lock()

    async def run(self) -> None:
        stop = threading.Event()
        try:
            while True:
                before = await off_loop(self._identity)
                await self.reload(only_if_changed=True)
                await off_loop(partial(self._wait_for_change, before, stop))
        finally:
            stop.set()

    async def reload(self, *, only_if_changed: bool = False) -> None:
        async with self._reloading:
            content = await off_loop(self._read)
            if content != self._seen:
                content = self._seen = await self._settled(content)
            elif only_if_changed:
                return
            try:
                config = await off_loop(lambda: self._parse(content))
            except UserError as error:
                self._emit("config_rejected", "error", path=str(self._path), error=str(error))
            else:
                self._apply(config)
                self._emit("config_reloaded", path=str(self._path), rules=len(config.rules))

    async def _settled(self, content: bytes | str) -> bytes | str:
        """Half of a file can be valid TOML, and select far more than the whole does."""
        give_up = anyio.current_time() + WRITER_PATIENCE_SECONDS
        while True:
            await anyio.sleep(SETTLE_SECONDS)
            being_written = anyio.current_time() < give_up and await off_loop(self._has_writer)
            earlier, content = content, await off_loop(self._read)
            if content == earlier and not being_written:
                return content

    def _wait_for_change(self, before: object, stop: threading.Event) -> None:
        with alarm_for(self._path) if self._notified else contextlib.nullcontext() as alarm:
            while not stop.is_set() and self._identity() == before:
                if alarm is None:
                    time.sleep(LOOK_SECONDS)
                elif alarm(NOTIFIED_LOOK_SECONDS):
                    time.sleep(SETTLE_SECONDS)  # an editor's save is several changes
                    return

    def _identity(self) -> object:
        """Unlike a stat, an open asks an NFS server."""
        try:
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            return error.errno
        return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns

    def _read(self) -> bytes | str:
        try:
            return loading.read(self._path)
        except UserError as error:
            return str(error)

    def _parse(self, content: bytes | str) -> Config:
        if isinstance(content, str):
            raise UserError(content)
        if not content.strip():
            raise UserError(f"{self._path}: is empty; to return to the defaults, leave a comment in it")
        return loading.parse(content, self._path, self._overrides)

    def _has_writer(self) -> bool:
        """Linux refuses a read lease on a file that anyone has open for writing."""
        if sys.platform != "linux":
            return False
        try:
            with self._path.open("rb") as file:
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease's SIGIO would end us
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


def watcher_for(
    settings: Settings, apply: Callable[[Config], None], emit: Emit, *, notified: bool = False
) -> ConfigWatcher | None:
    """None without a file, and for a pipe, as from <(...), which can be read only once.

    A user has only 128 inotify instances, so the many `exec`s of a sweep must not each be `notified`.
    """
    path = settings.path
    return ConfigWatcher(path, settings, apply, emit, notified=notified) if path and path.is_file() else None
