"""Whoever signals an `exec` run, and however, its job gets each signal once."""

import os
import signal
from collections import Counter
from signal import SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2

import psutil
import pytest

from tests.support import is_alive, wait_until
from tests.support.jobs import hog, pids_of

pytestmark = pytest.mark.usefixtures("bystander")
SIGNALS = [SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGQUIT, SIGALRM]


@pytest.fixture
def run(devwatch):
    run = devwatch("exec", "--", *hog("--report", *(number.name for number in [*SIGNALS, SIGUSR2])))
    pids_of(run)
    run.wait_for("job_started")
    return run


def detector_of(run):
    [detector] = [child for child in psutil.Process(run.pid).children() if child.pid not in pids_of(run)]
    return detector


def arrived(run, *expected):
    """What the job has got, once it has had those, and a SIGUSR2 that was relayed behind any duplicate."""

    def so_far():
        return Counter(signal.Signals[line[4:]] for line in run.stdout.splitlines() if line[:4] == "got ")

    wait_until(lambda: so_far() >= Counter(expected), lambda: f"{expected} in:\n{run.stdout}")
    before = so_far()[SIGUSR2]
    os.kill(run.pid, SIGUSR2)
    wait_until(lambda: so_far()[SIGUSR2] > before, "SIGUSR2")
    return sorted(number for number in so_far().elements() if number != SIGUSR2)


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the wrapper", "to the group"])
def test_signals_arrive_once_singly_and_in_a_burst(run, send):
    for count, number in enumerate(SIGNALS, 1):
        send(run.pid, number)
        assert arrived(run, number) == sorted(SIGNALS[:count])
    for number in SIGNALS:  # systemd's SendSIGHUP= sends two at once
        send(run.pid, number)
    assert arrived(run, *SIGNALS * 2) == sorted(SIGNALS * 2)


def test_a_groups_signal_is_told_from_the_wrappers_own_beside_it(run):
    wrapper = psutil.Process(run.pid)
    wrapper.suspend()  # so that it finds all three waiting, as on a busy machine
    os.killpg(run.pid, SIGTERM)
    os.kill(run.pid, SIGUSR1)
    os.killpg(run.pid, SIGALRM)
    assert wait_until(lambda: "SIGTERM" in run.stdout and "SIGALRM" in run.stdout)
    wrapper.resume()
    assert arrived(run, SIGUSR1, SIGALRM, SIGTERM) == [SIGUSR1, SIGALRM, SIGTERM]


def test_a_signal_to_the_group_does_not_hide_the_next_to_the_wrapper(run):
    os.killpg(run.pid, SIGTERM)
    assert arrived(run, SIGTERM) == [SIGTERM]
    os.kill(run.pid, SIGTERM)
    assert arrived(run, SIGTERM, SIGTERM) == [SIGTERM, SIGTERM]


def test_a_job_that_left_the_group_gets_the_groups_signal(devwatch):
    run = devwatch("exec", "--", "setsid", *hog("--report", "SIGINT", "SIGUSR2"))
    pids_of(run)
    run.wait_for("job_started")
    os.killpg(run.pid, SIGINT)
    assert arrived(run, SIGINT) == [SIGINT]


@pytest.mark.parametrize("mishap", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_no_signal_is_lost_with_the_detector(run, mishap):
    detector_of(run).send_signal(mishap)
    os.kill(run.pid, SIGTERM)
    assert arrived(run, SIGTERM) == [SIGTERM]


def test_the_detector_does_not_outlive_a_killed_wrapper(run):
    detector = detector_of(run)
    run.process.kill()
    wait_until(lambda: not is_alive(detector.pid), "the detector to end")
    assert is_alive(pids_of(run)[0])
