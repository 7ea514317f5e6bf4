"""What the tests share: a handle on a real devwatch process, and ways to wait."""

import json
import sys
import textwrap
import time
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[2]
MiB, GiB = 1 << 20, 1 << 30
DEVWATCH = [sys.executable, "-m", "devwatch"]
MARK = "_STARTED_BY_TEST"  # every descendant inherits it; the _ keeps it out of a checkpoint's owner
PATIENCE = 90  # seconds; only a failing test waits this long


def wait_until(probe, what="the condition", seconds=PATIENCE):
    """Polls until `probe` returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return found


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def marked(marks):
    marks = set(marks)
    return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(MARK) in marks]


class Running:
    """A process that a test started, with its output and, for devwatch, its events."""

    def __init__(self, process, files, mark=None):
        self.process, self.mark = process, mark
        self.pid = process.pid
        self._files = files

    @property
    def stdout(self):
        return self._files.with_suffix(".out").read_text(errors="replace")

    @property
    def stderr(self):
        return self._files.with_suffix(".err").read_text(errors="replace")

    def events(self, name=None, **fields):
        log = self._files.with_suffix(".jsonl")
        whole_lines = log.read_text().split("\n")[:-1] if log.exists() else []
        wanted = fields | ({"event": name} if name else {})
        return [event for event in map(json.loads, whole_lines) if wanted.items() <= event.items()]

    def wait_for(self, name, count=1, **fields):
        """The `count`th such event."""

        def seen():
            ended = self.process.poll() is not None
            found = self.events(name, **fields)[count - 1 :]
            assert found or not ended, f"it ended without {name} {fields}:\n{self.stderr}"
            return found

        return wait_until(seen, lambda: f"{name} {fields}:\n{self.stderr}")[0]

    def leftovers(self):
        assert self.mark
        return marked([self.mark])

    def wait_for_output(self, text):
        wait_until(lambda: text in self.stdout, lambda: f"{text!r} in:\n{self.stdout}\n{self.stderr}")

    def wait(self, seconds=PATIENCE):
        wait_until(lambda: self.process.poll() is not None, lambda: f"the exit:\n{self.stderr}", seconds)
        return self.process.returncode
