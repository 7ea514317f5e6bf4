"""Where checkpoints live. Each is written as a draft and then renamed, so every `step-N` is whole."""

from __future__ import annotations

import enum
import errno
import itertools
import os
import re
import shutil
import socket
import time
from pathlib import Path
from time import monotonic
from typing import Any

from devwatch.agent.checkpoint.files import rename_durably
from devwatch.errors import UserError
from devwatch.protocol import DEFAULT_OUTPUT_DIR
from devwatch.sources.kernel_files import read_optional

MAIN_FILE = "checkpoint.pt"
KEPT = 2
# So much training is repeated for an unbroken run's results. It outlasts the two minutes between the default rule's
# early saves, since the save just before a stop often has no time to wait for the end of a step.
REPEATABLE_SECONDS = 180.0
_SUBFOLDER = "checkpoints"
_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")


class Quality(enum.IntEnum):
    TORN = 0  # its weights are not those of a whole step
    PLACELESS = 1  # the script's loop cannot go on from it
    WHOLE = 2
    EXACT = 3

    @classmethod
    def of(cls, saved: dict[str, Any]) -> Quality:
        if saved.get("torn") or saved.get("weights_only"):
            return cls.TORN
        return cls.PLACELESS if saved.get("placeless") else cls.EXACT if saved["exact"] else cls.WHOLE


class Folders:
    def __init__(self) -> None:
        # Fixed now, since the script may change its working directory.
        own_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        own_run = Path(os.environ.get("DEVWATCH_OUTPUT_DIR") or DEFAULT_OUTPUT_DIR, own_name)
        run, given = os.environ.get("DEVWATCH_RUN_DIR"), os.environ.get("DEVWATCH_RESUME_DIR")
        self.home = Path(run or own_run).absolute() / _SUBFOLDER  # made only when there is something to save
        self.is_execs = bool(run)
        self.given = Path(given).absolute() if given else None  # by --resume
        # What this training wrote or resumed from in this run, oldest first. Nothing else is pruned.
        self.lineage: dict[Path, Quality] = {}
        self._exact_save: tuple[int, float] | None = None  # the last one's step and time

    def begin_training(self) -> None:
        self.lineage, self._exact_save = {}, None

    def recent_exact_step(self) -> int | None:
        step, when = self._exact_save or (None, 0.0)
        return step if monotonic() - when <= REPEATABLE_SECONDS else None

    def note_exact_save(self, step: int) -> None:
        self._exact_save = step, monotonic()

    def new_draft(self) -> Path:
        self._make_home()
        prefix = f".draft-{socket.gethostname()}-"
        for abandoned in self.home.glob(f"{prefix}*"):
            if _has_ended(abandoned.name.removeprefix(prefix)):
                shutil.rmtree(abandoned, ignore_errors=True)
        draft = self.home / f"{prefix}{os.getpid()}"
        draft.mkdir(mode=0o700)
        return draft

    def require_space(self, size: int) -> None:
        """Filling the disk would break the job's own writes as well."""
        if (free := shutil.disk_usage(self.home).free) < size:
            message = f"{size >> 20} MiB are needed and {free >> 20} MiB are free"
            raise OSError(errno.ENOSPC, message, str(self.home))

    def is_in_memory(self) -> bool:
        device = self.home.stat().st_dev
        mount = rf"(?m)^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs) "
        return re.search(mount.encode(), read_optional("/proc/self/mountinfo")) is not None

    def publish(self, draft: Path, step: int, quality: Quality) -> Path:
        folder = self._free_name(step)
        rename_durably(draft, folder)
        self._extend_lineage(folder, quality)
        return folder

    def link(self, folder: Path, step: int, quality: Quality) -> None:
        """Let this node's run folder lead to a checkpoint in another's."""
        self._make_home()
        name = self._free_name(step)
        name.symlink_to(folder)
        self._extend_lineage(name, quality)

    def own_files(self) -> list[Path]:
        return _files_in(self.home) if self.is_execs else []

    def given_files(self) -> list[Path]:
        if (given := self.given) is None:
            return []
        named = self.given_file() or _files_in(given / _SUBFOLDER) or _files_in(given)
        if not (named or self.own_files()):
            raise UserError(
                f"{given} holds no checkpoint; give --resume a run's folder, a step's or a {MAIN_FILE}"
            )
        return named

    def given_file(self) -> list[Path]:
        """The one that --resume names, if it names one and not a whole run."""
        return [path for path in (self.given, self.given / MAIN_FILE) if path.is_file()] if self.given else []

    def _make_home(self) -> None:
        self.home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.home.mkdir(mode=0o700, exist_ok=True)

    def _free_name(self, step: int) -> Path:
        repeats = (f".{number}" for number in itertools.count(2))
        names = (self.home / f"step-{step:08}{suffix}" for suffix in itertools.chain([""], repeats))
        return next(name for name in names if not os.path.lexists(name))

    def _extend_lineage(self, newest: Path, quality: Quality) -> None:
        """Keep the last two, and the last of each better quality."""
        lineage = self.lineage
        lineage[newest] = quality
        folders = list(lineage)
        for place, old in enumerate(folders[:-KEPT]):
            if all(lineage[old] > lineage[later] for later in folders[place + 1 :]):
                continue
            del lineage[old]
            if old.is_symlink():
                old.unlink()
            else:
                (old / MAIN_FILE).unlink(missing_ok=True)  # first, so that no half-removed one looks whole
                shutil.rmtree(old, ignore_errors=True)


def is_resumable_run() -> bool:
    return bool(os.environ.get("DEVWATCH_RUN_DIR") or os.environ.get("DEVWATCH_RESUME_DIR"))


def rank_file(folder: Path, rank: int) -> Path:
    return folder / "ranks" / f"{rank}.pt" if rank else folder / MAIN_FILE


def _files_in(folder: Path) -> list[Path]:
    """The furthest step first. Times are not compared: a copy changes them."""
    names = filter(None, (_NAME.fullmatch(path.name) for path in folder.glob("step-*")))
    ordered = sorted(names, key=lambda name: (int(name[1]), int(name[2] or 1)), reverse=True)
    return [file for name in ordered if (file := folder / name[0] / MAIN_FILE).is_file()]


def _has_ended(pid: str) -> bool:
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except (PermissionError, ValueError):
        return False
    return int(pid) == os.getpid()  # in a container, every try has the same PID
