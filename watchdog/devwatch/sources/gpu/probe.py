"""Starts and talks to a probe: a helper process that makes the driver calls that can hang or crash."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from devwatch.model import Reading
from devwatch.sources.gpu import visibility
from devwatch.sources.gpu.backends import NO_ANSWER, DriverError

START_TIMEOUT = 15.0  # without persistence mode, NVML takes a second or more a GPU to start
ANSWER_TIMEOUT = 3.0
MIN_BACKOFF, MAX_BACKOFF = 1.0, 30.0
_EXIT_TIMEOUT = 0.2
# Unset for a probe: it must see every device, and zesInit fails if ZES_ENABLE_SYSMAN is set.
_UNSET = (*visibility.VARIABLES, "ZES_ENABLE_SYSMAN")


class Probe:
    """One probe process, started on demand. After a failure, requests raise its reason until the back-off ends."""

    def __init__(self, kind: str, root: Path) -> None:
        self._argv = [sys.executable, "-P", "-m", "devwatch.sources.gpu.probe_main", kind, str(root)]
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()  # `close` comes from another thread
        self._closed = False
        self._deadline: float | None = None  # set while a request is pending
        self._received = b""
        self._failure: str | None = None
        self._backoff = MIN_BACKOFF
        self._retry_at = 0.0

    def ask(self, index: int | None, *, wait: bool = True) -> Any:
        """The readings of device `index`, or for None the number of devices. Raises DriverError.

        Without `wait`, it returns None if there is no answer yet; repeat the same request later.
        """
        if self._deadline is None:
            self._deadline = self._send(index)
        assert self._process
        assert self._process.stdout
        poller = select.poll()
        poller.register(self._process.stdout, select.POLLIN)
        while not self._received.endswith(b"\n"):
            left = max(0.0, self._deadline - time.monotonic())
            if not poller.poll(left * 1000 if wait else 0):
                if left and not wait:
                    return None
                raise self.fail(NO_ANSWER)
            if not (chunk := self._process.stdout.read(1 << 16)):
                raise self.fail(f"the driver's library crashed ({self._reap()}); look in dmesg")
            self._received += chunk
        answer, self._received, self._deadline = json.loads(self._received), b"", None
        if "error" in answer:
            raise self.fail(answer["error"])
        return answer["value"]

    def fail(self, reason: str) -> DriverError:
        """Kills the process and returns the error to raise. Each failure in a row doubles the back-off."""
        self._kill()
        self._failure, self._deadline, self._received = reason, None, b""
        self._retry_at = time.monotonic() + self._backoff
        self._backoff = min(2 * self._backoff, MAX_BACKOFF)
        return DriverError(reason)

    def reset_backoff(self) -> None:
        self._backoff = MIN_BACKOFF

    def close(self) -> None:
        with self._starting:
            self._closed = True
            self._kill()

    def _send(self, index: int | None) -> float:
        """Returns the deadline for the answer."""
        timeout = ANSWER_TIMEOUT
        if self._process is None or self._failure:
            self._start()
            timeout = START_TIMEOUT
        assert self._process
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `ask` finds out how it died
            self._process.stdin.write(json.dumps(index).encode() + b"\n")
        return time.monotonic() + timeout

    def _start(self) -> None:
        with self._starting:
            # A probe that is stuck in the kernel survives SIGKILL. Starting more would only pile them up.
            is_stuck = self._process is not None and self._process.poll() is None
            if self._closed or is_stuck or time.monotonic() < self._retry_at:
                raise DriverError(self._failure or "devwatch is stopping")
            try:
                self._process = subprocess.Popen(
                    self._argv,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env={name: value for name, value in os.environ.items() if name not in _UNSET},
                    start_new_session=True,  # so that Ctrl-C does not reach it
                )
            except OSError as error:
                raise self.fail(f"cannot start a probe: {error}") from None
            self._failure = None

    def _kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._reap()

    def _reap(self) -> str:
        """Waits briefly for the process, and says how it ended."""
        assert self._process
        try:
            code = self._process.wait(_EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            return "it closed its output"
        return f"exit status {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"


class ProbedDriver:
    """A backend's Driver, run in a probe.

    A device that hangs or crashes the probe keeps that probe, to be retried in the background. The other
    devices go on with a new one.
    """

    def __init__(self, kind: str, root: Path) -> None:
        self._kind = kind
        self._root = root
        self._probe = Probe(kind, root)
        self._is_new = False  # the probe has replaced a failed one, and has not answered yet
        self._isolated: dict[int, tuple[Probe, str]] = {}  # by device: its own probe, and why it failed
        self._errors: list[str | None] = []  # by device, in this round
        self._closed = False

    def count(self) -> int:
        errors, self._errors = self._errors, []
        if errors and all(errors):  # after a driver upgrade, only a new process can read anything
            raise self._probe.fail(str(errors[0]))
        if errors:
            self._probe.reset_backoff()
        return int(self._probe.ask(None))

    def read(self, index: int) -> list[Reading]:
        if index in self._isolated:
            self._retry(index)
        if self._closed:
            raise DriverError("devwatch is stopping")
        if self._is_new:  # start it first, so that a failure to start is not blamed on this device
            self._probe.ask(None)
            self._is_new = False
        try:
            readings = list(map(_decode, self._probe.ask(index)))
        except DriverError as error:
            self._isolated[index] = self._probe, str(error)
            self._probe, self._is_new = Probe(self._kind, self._root), True
            raise
        self._errors.append(None if readings[0].total else readings[0].reason)
        return readings

    def close(self) -> None:
        self._closed = True
        for probe in (self._probe, *(probe for probe, _ in list(self._isolated.values()))):
            probe.close()

    def _retry(self, index: int) -> None:
        """Raises DriverError until the device has answered its own probe."""
        probe, reason = self._isolated[index]
        if probe.ask(index, wait=False) is None:
            raise DriverError(reason)
        probe.close()
        del self._isolated[index]


def _decode(fields: dict[str, Any]) -> Reading:
    if fields["processes"] is not None:
        fields["processes"] = {int(pid): size for pid, size in fields["processes"].items()}
    return Reading(**fields)
