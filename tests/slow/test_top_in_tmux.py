"""`top` as a terminal really draws it."""

import re
import shlex
import shutil
import subprocess

import pytest

from tests.support import DEVWATCH, wait_until, write
from tests.support.jobs import hog, selecting, unique_name

pytestmark = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")


@pytest.fixture
def tmux(tmp_path):
    def tmux(*arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", tmp_path / "tmux", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    tmux("new-session", "-d", "-x", "80", "-y", "24", "bash --norc")
    yield tmux
    tmux("kill-server")


def test_it_shows_a_leak_follows_a_resize_and_gives_the_shell_back(devwatch, start, tmp_path, tmux):
    def wait_to_see(pattern):
        return wait_until(
            lambda: re.search(pattern, tmux("capture-pane", "-p")), lambda: tmux("capture-pane", "-p")
        )

    name = unique_name()
    path = write(tmp_path / "watch.toml", f"default_rules = false\n{selecting(name)}")
    devwatch("run", "--config", path).wait_for("started")
    tmux("send-keys", f"{shlex.join(DEVWATCH)} top --interval 300ms", "Enter")
    job = start(*hog("--take", 100, "--rate", 50, name=name))
    wait_to_see(rf"hog.py \(chosen\) +{job.pid} \S+ +guarded +10\d\.\d MiB")
    wait_to_see(rf"job started +chosen\[{job.pid}\]")

    tmux("resize-window", "-x", "120", "-y", "30")
    wait_to_see(r"^devwatch on .{100}\d\d:\d\d:\d\d\n")
    tmux("send-keys", "C-z")
    wait_to_see("Stopped")
    tmux("send-keys", "fg", "Enter")
    wait_to_see("RECENT EVENTS")
    tmux("send-keys", "q")
    wait_until(lambda: "RECENT EVENTS" not in tmux("capture-pane", "-p"))
    tmux("send-keys", "echo status $?", "Enter")
    wait_to_see("status 0")
