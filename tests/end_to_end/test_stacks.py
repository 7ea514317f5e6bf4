"""The line of a job that dies in one call, and what reading it may never cost. tests/slow has ten such jobs."""

import contextlib
import sys

import psutil
import pytest

from tests.support import is_alive, wait_until, write
from tests.support.one_call import advised_mib, blamed_line

pytestmark = pytest.mark.usefixtures("bystander")

# One line allocates, touches half of it, and keeps a CPU busy. So it is there however late devwatch looks.
JOB = """
    import hashlib, os, numpy
    print(os.getpid())
    (grid := numpy.empty(400 << 20, "u1"))[: 200 << 20].fill(1), hashlib.pbkdf2_hmac("sha1", b"", b"", 1 << 30)
"""
# It holds devwatch still during the call, as a busy machine may.
QUICK_JOB = """
    import os, signal, time
    os.kill(os.getppid(), signal.SIGSTOP)
    block = b"x" * (200 << 20)
    os.kill(os.getppid(), signal.SIGCONT), time.sleep(600)
"""
# devwatch, with its patience as an argument, since the machine may be busy.
GUARD = """
    import sys, time
    from devwatch.cli import main
    from devwatch.policy import stacks
    from devwatch.sources.stack import py_spy
    patience = float(sys.argv.pop(1))
    stacks.may_go_on_waiting = lambda _, __, seconds: seconds < patience
    if sys.argv.pop(1) == "stuck":
        py_spy.working_thread = lambda *_: time.sleep(600)
    main(sys.argv[1:])
"""


@pytest.fixture
def guard(start, tmp_path):
    command = "exec", "--limit", "100MiB", "--", sys.executable, write(tmp_path / "job.py", JOB)
    return lambda *how: start(sys.executable, write(tmp_path / "guard.py", GUARD), *how, *command)


def test_the_line_and_a_size_that_counts_what_was_not_yet_touched(guard):
    run = guard(600, "working")
    assert (run.wait(), blamed_line(run.stderr)) == (75, 4), run.stderr
    assert 450 <= advised_mib(run.stderr) <= 560


def test_a_call_that_was_over_before_it_was_seen_does_not_get_the_next_line_blamed(guard, tmp_path):
    write(tmp_path / "job.py", QUICK_JOB)
    run = guard(600, "working")
    assert (run.wait(), blamed_line(run.stderr)) == (75, None), run.stderr
    assert "job.py:5, once it had stopped growing" in run.stderr


def test_a_stuck_reader_does_not_keep_the_job_from_being_ended(guard):
    run = guard(0.2, "stuck")
    assert (run.wait(), blamed_line(run.stderr)) == (75, None)
    assert not is_alive(int(run.stdout))


def test_a_job_that_is_frozen_to_be_read_thaws_if_devwatch_is_killed(guard):
    def is_thawer_ready():
        with contextlib.suppress(psutil.Error):
            return any("thaw" in child.cmdline() for child in psutil.Process(run.pid).children())

    run = guard(600, "stuck")
    run.wait_for_output("\n")
    job = psutil.Process(int(run.stdout))
    wait_until(lambda: is_thawer_ready() and job.status() == psutil.STATUS_STOPPED)
    run.process.kill()
    wait_until(lambda: job.status() != psutil.STATUS_STOPPED)
