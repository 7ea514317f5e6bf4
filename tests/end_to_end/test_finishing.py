"""Scripts that leak more than their limit finish under `--restarts`, as if they had never been stopped."""

import sys

import pytest

from tests.agent.supervisor import SCRIPTS
from tests.support import REPOSITORY

pytestmark = pytest.mark.usefixtures("bystander")


def restarted_and_unbroken(devwatch, start, limit, command, leaking_command):
    unbroken = start(sys.executable, *command)
    run = devwatch("exec", "--limit", limit, "--restarts", 9, "--", *leaking_command)
    assert (unbroken.wait(), run.wait(170)) == (0, 0), run.stderr
    assert run.stdout.splitlines()[-1].startswith("weights ")
    assert run.stdout.splitlines()[-1] == unbroken.stdout.splitlines()[-1], run.stderr
    assert run.events("incident_written")[0]["verdict"] != "loader_workers"  # they only share what it leaked
    return run.events("checkpoint_resumed")


@pytest.mark.parametrize(("accumulate", "steps_in_epoch"), [(1, 61), (2, 31)])
def test_a_loop_over_epochs_with_one_word_added(accumulate, steps_in_epoch, devwatch, start):
    command = [REPOSITORY / "examples/epochs.py", "--accumulate", accumulate]
    resumed = restarted_and_unbroken(
        devwatch, start, "600MiB", command, [sys.executable, *command, "--leak", 6]
    )
    assert sum(event["step"] % steps_in_epoch != 0 for event in resumed) >= 2


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_an_unchanged_script_of_a_framework(framework, devwatch, start, monkeypatch):
    monkeypatch.setenv("SAMPLES", "128")
    command = [SCRIPTS / "unchanged.py", framework]
    assert restarted_and_unbroken(
        devwatch, start, "800MiB", command, ["env", "LEAK_MIB=5", sys.executable, *command]
    )
