"""Passes `exec`'s signals on to its job, so that each arrives exactly once.

A signal to the wrapper alone (`kill PID`, `docker stop`) must be forwarded. One to the whole process group or
cgroup (Ctrl-C, systemd, Slurm) has reached the job already, and a second would interrupt its clean-up.
Nothing in a signal tells the two apart, so a witness does: an idle `cat` beside us, which dies of the
second kind only.
"""

import contextlib
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

from devwatch.sources.kernel_files import stat_fields

ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
RELAYED = (*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
WITNESS_SECONDS = 0.05  # systemd signals the main process first, and then the rest
MOST_WAITS = 40


class SignalRelay:
    def __init__(self) -> None:
        self.job: subprocess.Popen[bytes] | None = None
        self.interrupted = False  # someone wants the run to end, so it must not be restarted
        self.before_sigterm: Callable[[], None] = lambda: None  # may block; not run for a group's signal
        self._received: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._witness: subprocess.Popen[bytes] | None = None
        for number in RELAYED:
            if signal.getsignal(number) != signal.SIG_IGN:  # what nohup ignores, the job inherits ignored
                signal.signal(number, self._receive)

    def start(self, job: subprocess.Popen[bytes]) -> None:
        """Signals that came before the job are passed on now."""
        first, self.job = self.job is None, job
        if first:
            self._witness = _start_witness()
            threading.Thread(target=self._relay_forever, name="devwatch-relay", daemon=True).start()

    def close(self) -> None:
        if witness := self._witness:
            witness.kill()
            witness.wait()

    def _receive(self, number: int, _frame: object) -> None:
        self.interrupted |= number in ENDING
        self._received.put(number)

    def _relay_forever(self) -> None:
        while True:
            number = self._received.get()
            if not self._reached_job(number):
                threading.Thread(target=self._forward, args=(number,), daemon=True).start()

    def _forward(self, number: int) -> None:
        if number == signal.SIGTERM:
            with contextlib.suppress(Exception):  # whatever happens, the job gets its signal
                self.before_sigterm()
        if self.job is not None:
            self.job.send_signal(number)  # safe from reuse: a child's PID is its own until we collect it

    def _reached_job(self, number: int) -> bool:
        if self._witness is None or self.job is None:
            return False
        if (fate := _fate_of(self._witness)) is None:
            return False
        if self._witness.stdin:
            self._witness.stdin.close()
        self._witness = _start_witness()
        try:
            return fate == -number and os.getpgid(self.job.pid) == os.getpgrp()
        except ProcessLookupError:
            return True


def _fate_of(witness: subprocess.Popen[bytes]) -> int | None:
    """On a busy machine a signalled witness waits its turn to die, and meanwhile is no longer asleep."""
    for _ in range(MOST_WAITS):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return witness.wait(WITNESS_SECONDS)
        if stat_fields(witness.pid)[:1] in ([b"S"], []):
            break
    return None


def _start_witness() -> subprocess.Popen[bytes] | None:
    """It ends by itself when we do, since its input closes."""
    quiet = subprocess.DEVNULL
    try:
        witness = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd="/")
        if sys.platform == "linux":
            resource.prlimit(witness.pid, resource.RLIMIT_CORE, (0, 0))  # Ctrl-\ would leave a core
    except OSError:
        return None
    return witness
