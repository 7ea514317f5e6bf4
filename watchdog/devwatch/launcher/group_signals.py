"""An idle shell in our process group and cgroup, which reports the signals that it gets.

Nobody signals it by name or PID, so whatever it gets was sent to the whole group.
"""

import contextlib
import subprocess
import threading
import time
from collections.abc import Iterable

SHELL = "/bin/sh"
SPREAD_SECONDS = 0.05  # systemd signals the main process first, and then the rest
ANSWER_SECONDS = 2.0
MEMORY_SECONDS = 2.0  # a signal that reached it alone must not hide one that reaches us later

# It echoes each line that it reads, after the traps that were due. Once we are gone, the echo ends it.
_SCRIPT = 'for n; do trap "echo $n" "$n"; done; while read -r line; echo "$line"; do line=; done'


class GroupSignalDetector:
    def __init__(self, signals: Iterable[int]) -> None:
        self._seen: list[tuple[int, float]] = []
        self._asked = self._answered = 0
        self._news = threading.Condition()
        self._shell: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):  # without it, a group's signal arrives twice; none is lost
            self._shell = subprocess.Popen(
                [SHELL, "-c", _SCRIPT, "witness", *(str(int(number)) for number in signals)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                cwd="/",
                env={"LC_ALL": "C"},
            )
            threading.Thread(
                target=self._listen, args=(self._shell.stdout,), name="devwatch-witness", daemon=True
            ).start()

    def also_got(self, number: int, when: float) -> bool:
        """Whether it got the signal that we got at `when`. Each of its signals answers for one of ours."""
        time.sleep(max(0, when + SPREAD_SECONDS - time.monotonic()))
        with self._news:
            self._catch_up()
            self._seen = [(seen, at) for seen, at in self._seen if at > when - MEMORY_SECONDS]
            match = next((sighting for sighting in self._seen if sighting[0] == number), None)
            if match:
                self._seen.remove(match)
        return match is not None

    def close(self) -> None:
        if self._shell:
            self._shell.kill()
            self._shell.wait()

    def _catch_up(self) -> None:
        """On a busy machine it may not have run since the signal, so silence proves nothing. An answer does."""
        if self._shell and self._shell.stdin:
            with contextlib.suppress(OSError):
                self._shell.stdin.write(b"?\n")
                self._asked += 1
                self._news.wait_for(lambda: self._answered >= self._asked, ANSWER_SECONDS)

    def _listen(self, lines: Iterable[bytes]) -> None:
        for line in map(bytes.strip, lines):
            with self._news:
                if line.isdigit():
                    self._seen.append((int(line), time.monotonic()))
                elif line:  # a read that a signal cut short echoes an empty one
                    self._answered += 1
                    self._news.notify()
