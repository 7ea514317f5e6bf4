"""The parent's end of a probe: a helper process for driver calls that can hang or crash."""

from __future__ import annotations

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

START_SECONDS = 15.0  # without persistence mode, NVML takes a second or more a GPU to start
ANSWER_SECONDS = 3.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 30.0
_EXIT_SECONDS = 0.2
# A probe reads every device, and zesInit refuses to run beside the older way of switching Sysman on.
_UNSET = (*visibility.VARIABLES, "ZES_ENABLE_SYSMAN")


class Probe:
    """Starts its process when asked. After a fault it repeats the reason until a pause has passed."""

    def __init__(self, kind: str, root: Path) -> None:
        self._argv = [sys.executable, "-P", "-m", "devwatch.sources.gpu.probe_main", kind, str(root)]
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()  # `close` comes from another thread
        self._closed = False
        self._deadline: float | None = None  # set while a question is unanswered
        self._received = b""
        self._fault: str | None = None
        self._pause = FIRST_PAUSE_SECONDS
        self._retry_at = 0.0

    def ask(self, question: int | None, *, wait: bool = True) -> Any:
        """Raises DriverError. Without `wait`, None means no answer yet: ask the same again later."""
        if self._deadline is None:
            self._deadline = self._send(question)
        assert self._process
        assert self._process.stdout
        poller = select.poll()
        poller.register(self._process.stdout, select.POLLIN)
        while not self._received.endswith(b"\n"):
            left = max(0.0, self._deadline - time.monotonic())
            if not poller.poll(left * 1000 if wait else 0):
                if left and not wait:
                    return None
                raise self.give_up(NO_ANSWER)
            if not (chunk := self._process.stdout.read(1 << 16)):
                raise self.give_up(f"the driver's library crashed ({self._ending()}); look in dmesg")
            self._received += chunk
        answer, self._received, self._deadline = json.loads(self._received), b"", None
        if "error" in answer:
            raise self.give_up(answer["error"])
        return answer["value"]

    def give_up(self, reason: str) -> DriverError:
        """Ends the process. Each fault in a row doubles the pause before the next."""
        self._kill()
        self._fault, self._deadline, self._received = reason, None, b""
        self._retry_at = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        return DriverError(reason)

    def forgive(self) -> None:
        self._pause = FIRST_PAUSE_SECONDS

    def close(self) -> None:
        with self._starting:
            self._closed = True
            self._kill()

    def _send(self, question: int | None) -> float:
        """Returns when the answer is due."""
        patience = ANSWER_SECONDS
        if self._process is None or self._fault:
            self._start()
            patience = START_SECONDS
        assert self._process
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # reading will tell how it died
            self._process.stdin.write(json.dumps(question).encode() + b"\n")
        return time.monotonic() + patience

    def _start(self) -> None:
        with self._starting:
            # One that is stuck in the kernel outlives SIGKILL, and more of them would only pile up.
            is_stuck = self._process is not None and self._process.poll() is None
            if self._closed or is_stuck or time.monotonic() < self._retry_at:
                raise DriverError(self._fault or "devwatch is stopping")
            try:
                self._process = subprocess.Popen(
                    self._argv,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env={name: value for name, value in os.environ.items() if name not in _UNSET},
                    start_new_session=True,  # out of Ctrl-C's reach
                )
            except OSError as error:
                raise self.give_up(f"cannot start a probe: {error}") from None
            self._fault = None

    def _kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._ending()

    def _ending(self) -> str:
        assert self._process
        try:
            code = self._process.wait(_EXIT_SECONDS)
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
        self._is_new = False
        self._suspects: dict[int, tuple[Probe, str]] = {}
        self._errors: list[str | None] = []  # by device, in this round
        self._closed = False

    def count(self) -> int:
        errors, self._errors = self._errors, []
        if errors and all(errors):  # after a driver upgrade, only a new process can read anything
            raise self._probe.give_up(str(errors[0]))
        if errors:
            self._probe.forgive()
        return int(self._probe.ask(None))

    def read(self, index: int) -> list[Reading]:
        if index in self._suspects:
            self._retry(index)
        if self._closed:
            raise DriverError("devwatch is stopping")
        if self._is_new:  # a fault while it starts is not this device's
            self._probe.ask(None)
            self._is_new = False
        try:
            readings = list(map(_decode, self._probe.ask(index)))
        except DriverError as error:
            self._suspects[index] = self._probe, str(error)
            self._probe, self._is_new = Probe(self._kind, self._root), True
            raise
        self._errors.append(None if readings[0].total else readings[0].reason)
        return readings

    def close(self) -> None:
        self._closed = True
        for probe in (self._probe, *(probe for probe, _ in list(self._suspects.values()))):
            probe.close()

    def _retry(self, index: int) -> None:
        """Raises DriverError until the device has answered its own probe."""
        probe, reason = self._suspects[index]
        if probe.ask(index, wait=False) is None:
            raise DriverError(reason)
        probe.close()
        del self._suspects[index]


def _decode(fields: dict[str, Any]) -> Reading:
    if fields["processes"] is not None:
        fields["processes"] = {int(pid): size for pid, size in fields["processes"].items()}
    return Reading(**fields)
