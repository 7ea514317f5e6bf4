"""The one locked folder that a run owns for its checkpoints and its record."""

import contextlib
import fcntl
import itertools
import os
import shutil
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from devwatch.protocol import DEFAULT_OUTPUT_DIR, TRAININGS_FOLDER

_LOCK, _FINISHED = ".lock", ".finished"


class RunFolder:
    """Takes the first of NAME, NAME-2, NAME-3... that is not locked and that no finished run has used."""

    def __init__(self, output_dir: Path, argv: Sequence[str], environ: Mapping[str, str]) -> None:
        self._output_dir = output_dir.absolute()
        name = _name(argv, environ)
        for number in itertools.count(1):
            self.path = self._output_dir / (name if number == 1 else f"{name}-{number}")
            if not (self.path / _FINISHED).exists() and self._lock():
                break

    def release(self, *, finished: bool) -> None:
        """Unlocks the folder, and removes it if it is empty. A finished run is marked, so that none resumes it."""
        with contextlib.suppress(OSError):
            (self.path / _LOCK).unlink()
            if not (self.path / "checkpoints").exists():
                shutil.rmtree(self.path / TRAININGS_FOLDER, ignore_errors=True)
            if finished and any(self.path.iterdir()):
                (self.path / _FINISHED).touch()
        os.close(self._descriptor)
        with contextlib.suppress(OSError):
            self.path.rmdir()
            if self._made_output_dir:
                self._output_dir.rmdir()

    def _lock(self) -> bool:
        self._made_output_dir = self._output_dir.name == DEFAULT_OUTPUT_DIR or not self._output_dir.exists()
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._descriptor = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            return False
        except OSError:
            pass  # Lustre is often mounted without locks; there, rely on the name being unique
        return True


def _name(argv: Sequence[str], environ: Mapping[str, str]) -> str:
    """Under Slurm the name survives a requeue, which keeps the job id but not the node."""
    if not environ.get("SLURM_JOB_ID", "").isdecimal():
        return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    task = environ.get("SLURM_PROCID", "")
    command = zlib.crc32(b"\0".join(map(os.fsencode, argv)))
    return f"slurm-{environ['SLURM_JOB_ID']}-{task if task.isdecimal() else 0}-{command:08x}"
