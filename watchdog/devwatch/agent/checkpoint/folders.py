"""Where checkpoints live. Each is written as a draft and then renamed, so every `step-N` is whole."""

from __future__ import annotations

import errno
import itertools
import os
import re
import shutil
import socket
import time
from functools import cache
from pathlib import Path
from typing import Any

from devwatch.agent.checkpoint.files import rename_durably
from devwatch.errors import UserError
from devwatch.protocol import DEFAULT_OUTPUT_DIR
from devwatch.sources.kernel_files import read_optional

MAIN_FILE = "checkpoint.pt"
KEPT = 2
_SUBFOLDER = "checkpoints"
_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")

TORN, WHOLE, EXACT = range(3)

# What this training wrote or resumed from in this run, oldest first, with its quality. Nothing else is pruned.
lineage: dict[Path, int] = {}


@cache
def home() -> Path:
    """This run's folder of checkpoints. It is made only when there is something to save."""
    own_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    own_run = Path(os.environ.get("DEVWATCH_OUTPUT_DIR") or DEFAULT_OUTPUT_DIR, own_name)
    return Path(os.environ.get("DEVWATCH_RUN_DIR") or own_run).absolute() / _SUBFOLDER


def rank_file(folder: Path, rank: int) -> Path:
    return folder / "ranks" / f"{rank}.pt" if rank else folder / MAIN_FILE


def new_draft() -> Path:
    _make_home()
    prefix = f".draft-{socket.gethostname()}-"
    for abandoned in home().glob(f"{prefix}*"):
        if _has_ended(abandoned.name.removeprefix(prefix)):
            shutil.rmtree(abandoned, ignore_errors=True)
    draft = home() / f"{prefix}{os.getpid()}"
    draft.mkdir(mode=0o700)
    return draft


def require_space(folder: Path, size: int) -> None:
    """Filling the disk would break the job's own writes as well."""
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(errno.ENOSPC, f"{size >> 20} MiB are needed and {free >> 20} MiB are free", str(home()))


def quality(saved: dict[str, Any]) -> int:
    is_torn = saved.get("torn", any("an update ahead" in note for note in saved.get("missing", ())))
    return EXACT if saved["exact"] else TORN if is_torn or saved.get("weights_only") else WHOLE


def publish(draft: Path, step: int, grade: int) -> Path:
    folder = _free_name(step)
    rename_durably(draft, folder)
    _extend_lineage(folder, grade)
    return folder


def link(folder: Path, step: int, grade: int) -> None:
    """Lets this node's run folder lead to a checkpoint in another's."""
    _make_home()
    name = _free_name(step)
    name.symlink_to(folder)
    _extend_lineage(name, grade)


def was_told_to_resume() -> bool:
    return bool(os.environ.get("DEVWATCH_RESUME_DIR"))


def is_resumable_run() -> bool:
    return bool(os.environ.get("DEVWATCH_RUN_DIR")) or was_told_to_resume()


def own_files() -> list[Path]:
    return _files_in(home()) if os.environ.get("DEVWATCH_RUN_DIR") else []


def given_files() -> list[Path]:
    """Those that --resume names."""
    if not was_told_to_resume():
        return []
    given = Path(os.environ["DEVWATCH_RESUME_DIR"]).absolute()
    named = [path for path in (given, given / MAIN_FILE) if path.is_file()]
    named = named or _files_in(given / _SUBFOLDER) or _files_in(given)
    if not (named or own_files()):
        raise UserError(
            f"{given} holds no checkpoint; give --resume a run's folder, a step's or a {MAIN_FILE}"
        )
    return named


def is_in_memory(folder: Path) -> bool:
    device = folder.stat().st_dev
    mount = rf"(?m)^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs) "
    return re.search(mount.encode(), read_optional("/proc/self/mountinfo")) is not None


def _make_home() -> None:
    home().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    home().mkdir(mode=0o700, exist_ok=True)


def _files_in(folder: Path) -> list[Path]:
    """The furthest step first. Times are not compared: a copy changes them."""
    names = filter(None, (_NAME.fullmatch(path.name) for path in folder.glob("step-*")))
    ordered = sorted(names, key=lambda name: (int(name[1]), int(name[2] or 1)), reverse=True)
    return [file for name in ordered if (file := folder / name[0] / MAIN_FILE).is_file()]


def _free_name(step: int) -> Path:
    repeats = (f".{number}" for number in itertools.count(2))
    names = (home() / f"step-{step:08}{suffix}" for suffix in itertools.chain([""], repeats))
    return next(name for name in names if not os.path.lexists(name))


def _extend_lineage(newest: Path, grade: int) -> None:
    """Keeps the last two, and the last of each better quality."""
    lineage[newest] = grade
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


def _has_ended(pid: str) -> bool:
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except (PermissionError, ValueError):
        return False
    return int(pid) == os.getpid()  # in a container, every try has the same PID
