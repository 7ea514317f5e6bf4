import os
import shutil
import time
from signal import SIGHUP, SIGTERM

import psutil
import pytest

from devwatch.launcher.group_signals import EXPIRY_SECONDS, GroupSignalDetector
from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("bystander")


@pytest.fixture(params=["sh", "bash"])
def detector_and_pid(request, tmp_path, monkeypatch):
    (tmp_path / "sh").symlink_to(shutil.which(request.param))  # bash is RHEL's sh, and macOS's
    monkeypatch.setattr("devwatch.launcher.group_signals.SHELL", str(tmp_path / "sh"))
    before = set(psutil.Process().children())
    detector = GroupSignalDetector([SIGHUP, SIGTERM])
    [shell] = set(psutil.Process().children()) - before
    wait_until(lambda: shell.status() == psutil.STATUS_SLEEPING, "its traps to be set")
    yield detector, shell.pid
    detector.close()


def test_each_signal_to_the_shell_matches_one_of_the_same_kind(detector_and_pid):
    detector, pid = detector_and_pid
    for _ in range(200):
        long_enough_ago = time.monotonic() - 1
        os.kill(pid, SIGTERM)
        answers = [detector.also_got(number, long_enough_ago) for number in (SIGTERM, SIGHUP, SIGTERM)]
        assert answers == [True, False, False]


def test_an_old_signal_expires(detector_and_pid):
    detector, pid = detector_and_pid
    os.kill(pid, SIGTERM)
    assert not detector.also_got(SIGHUP, time.monotonic())  # it has reported the SIGTERM by now
    time.sleep(EXPIRY_SECONDS)
    assert not detector.also_got(SIGTERM, time.monotonic())
