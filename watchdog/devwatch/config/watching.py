"""Hot reload.

Watching the file itself misses every save-by-rename after the first, and watching for its name misses a
swapped symlink. So any change in its folder only prompts a read, and the bytes decide. A slow timer covers
filesystems that send no notifications.
"""

import fcntl
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import anyio
import watchfiles

from devwatch.config import loading
from devwatch.config.schema import Config
from devwatch.config.settings import Settings
from devwatch.errors import UserError
from devwatch.model import Emit
from devwatch.threads import off_loop

POLL_SECONDS = 10.0
SETTLE_SECONDS = 0.15  # a file must stand still this long
WRITER_PATIENCE_SECONDS = 10.0  # NFS always claims that there is a writer
_STEP_MILLISECONDS = 250  # how often watchfiles wakes to look; its default costs an idle daemon too much


class ConfigWatcher:
    def __init__(self, path: Path, settings: Settings, apply: Callable[[Config], None], emit: Emit) -> None:
        self._path = path.absolute()
        self._seen: bytes | str = settings.content  # the last bytes read, or why there were none
        self._overrides = settings.overrides
        self._apply = apply
        self._emit = emit
        self._prompted = anyio.Event()
        self._reloading = anyio.Lock()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch_folders)
            while True:
                await self.reload(only_if_changed=True)
                with anyio.move_on_after(POLL_SECONDS):
                    await self._prompted.wait()
                self._prompted = anyio.Event()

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

    async def _watch_folders(self) -> None:
        while True:
            try:
                await self._watch_until_links_change()
            except Exception:  # noqa: BLE001 - out of inotify watches, say; reading often does as well
                for _ in range(int(POLL_SECONDS * 2)):
                    await anyio.sleep(0.5)
                    self._prompted.set()

    async def _watch_until_links_change(self) -> None:
        folders, stop = await off_loop(self._folders), anyio.Event()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._accompany_watch, stop)
            async for _ in watchfiles.awatch(
                *folders,
                watch_filter=None,
                debounce=_STEP_MILLISECONDS,
                step=_STEP_MILLISECONDS,
                stop_event=stop,
                recursive=False,
            ):
                self._prompted.set()
                if await off_loop(self._folders) != folders:
                    stop.set()

    async def _accompany_watch(self, stop: anyio.Event) -> None:
        try:
            await anyio.sleep(SETTLE_SECONDS)
            self._prompted.set()  # for a save that came just before the watch began
            await stop.wait()
        finally:
            stop.set()  # awatch's thread does not notice a cancellation

    def _folders(self) -> set[Path]:
        """Where a save can happen: beside the file, beside what it links to, and beside a linked folder."""
        links = [folder.parent for folder in self._path.parents if folder.is_symlink()]
        return {Path(os.path.realpath(folder)) for folder in (self._path.parent, *links)} | {
            Path(os.path.realpath(self._path)).parent
        }
