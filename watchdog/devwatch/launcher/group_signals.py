"""Tells whether a signal was sent to our whole process group or cgroup, or to devwatch alone.

An idle shell runs in both and prints the number of each signal that it gets. Nobody signals it by name or
PID, so any signal that it gets was sent to the whole group.
"""

import contextlib
import subprocess
import threading
import time
from collections.abc import Iterable

SHELL = "/bin/sh"
SPREAD_SECONDS = 0.05  # systemd signals the main process first, and then the rest
ECHO_TIMEOUT = 2.0
# A signal that reached only the shell expires, so that it cannot match one that we get later.
EXPIRY_SECONDS = 2.0

# The shell runs any pending traps before it echoes a line. Once we have exited, the echo fails and ends it.
_SCRIPT = 'for n; do trap "echo $n" "$n"; done; while read -r line; echo "$line"; do line=; done'


class GroupSignalDetector:
    def __init__(self, signals: Iterable[int]) -> None:
        self._seen: list[tuple[int, float]] = []
        self._lines_sent = self._lines_echoed = 0
        self._changed = threading.Condition()
        self._shell: subprocess.Popen[bytes] | None = None
        # If there is no shell, the job gets a group's signal twice, but misses none.
        with contextlib.suppress(OSError):
            self._shell = subprocess.Popen(
                [SHELL, "-c", _SCRIPT, "sh", *(str(int(number)) for number in signals)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                cwd="/",
                env={"LC_ALL": "C"},
            )
            threading.Thread(
                target=self._listen, args=(self._shell.stdout,), name="devwatch-group-signals", daemon=True
            ).start()

    def also_got(self, number: int, when: float) -> bool:
        """Whether the shell also got the signal that we got at `when`. Each of its signals matches only once."""
        time.sleep(max(0, when + SPREAD_SECONDS - time.monotonic()))
        with self._changed:
            self._catch_up()
            self._seen = [(seen, at) for seen, at in self._seen if at > when - EXPIRY_SECONDS]
            match = next((entry for entry in self._seen if entry[0] == number), None)
            if match:
                self._seen.remove(match)
        return match is not None

    def close(self) -> None:
        if self._shell:
            self._shell.kill()
            self._shell.wait()

    def _catch_up(self) -> None:
        """Waits for the shell to echo a line, since on a busy machine it may not have run its traps yet."""
        if self._shell and self._shell.stdin:
            with contextlib.suppress(OSError):
                self._shell.stdin.write(b"?\n")
                self._lines_sent += 1
                self._changed.wait_for(lambda: self._lines_echoed >= self._lines_sent, ECHO_TIMEOUT)

    def _listen(self, lines: Iterable[bytes]) -> None:
        for line in map(bytes.strip, lines):
            with self._changed:
                if line.isdigit():
                    self._seen.append((int(line), time.monotonic()))
                elif line:  # the shell echoes an empty line when a signal interrupts its read
                    self._lines_echoed += 1
                    self._changed.notify()
