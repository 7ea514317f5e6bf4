"""Sleeping until a path may lead to other bytes, where Linux can be trusted to tell."""

import contextlib
import ctypes
import os
import select
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from devwatch.config.paths import way_to

_MODIFY, _ATTRIB, _DELETE_SELF, _MOVE_SELF, _DONT_FOLLOW = 0x2, 0x4, 0x400, 0x800, 0x2000000
_ANY_PLACE = _DELETE_SELF | _MOVE_SELF | _DONT_FOLLOW
_FILE_OR_LINK = _ANY_PLACE | _MODIFY | _ATTRIB  # a rename over it changes its count of links


@contextlib.contextmanager
def alarm_for(path: Path) -> Iterator[Callable[[float], bool] | None]:
    """Yields a call that waits so many seconds for a change and says whether one came. None if none would.

    The file is watched, and every folder and link on the way to it. Can block.
    """
    libc = ctypes.CDLL(None)
    if sys.platform != "linux" or (descriptor := libc.inotify_init1(os.O_CLOEXEC)) < 0:
        yield None
        return
    try:
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        is_watched = _watch(libc, descriptor, path)
        yield (lambda seconds: bool(poller.poll(seconds * 1000))) if is_watched else None
    finally:
        os.close(descriptor)


def _watch(libc: ctypes.CDLL, descriptor: int, path: Path) -> bool:
    try:
        for place in way_to(path):
            status = place.lstat()
            mask = _ANY_PLACE if stat.S_ISDIR(status.st_mode) else _FILE_OR_LINK
            # A filesystem with no disk of its own may be changed from another machine.
            if (
                not os.major(status.st_dev)
                or libc.inotify_add_watch(descriptor, os.fsencode(place), mask) < 0
            ):
                return False
    except OSError:
        return False
    return True
