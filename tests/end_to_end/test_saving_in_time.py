"""The supervisor's side of a checkpoint: its deadlines, and what follows from its outcome."""

import sys

import pytest

from tests.support import write
from tests.support.jobs import PLENTY, TRAIN, actions, hog, line_below_free

pytestmark = pytest.mark.usefixtures("bystander")

TWO_STEPS = """
    import time, torch, devwatch
    model = torch.nn.Linear(4, 4)
    optimizer, kept = torch.optim.SGD(model.parameters(), lr=0.1), []
    def step():
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    step(), step()
"""


def script(tmp_path, rest):
    return [sys.executable, write(tmp_path / "job.py", TWO_STEPS + rest)]


def test_a_validation_that_leaks_is_saved_before_memory_runs_out(devwatch, tmp_path):
    validating = """
    with torch.no_grad():
        while True:
            kept.append((model(torch.ones(4)), torch.ones(1 << 18)))
            time.sleep(0.04)
    """
    run = devwatch("exec", "--limit", "500MiB", "--", *script(tmp_path, validating))
    assert run.wait() == 75
    [saved] = run.events("checkpoint_saved")
    assert (saved["step"], saved["exact"]) == (2, False)


def test_a_save_that_hangs_times_out_and_the_job_is_not_stopped(devwatch, tmp_path):
    hanging = """
    devwatch.on_pressure(lambda: time.sleep(600))
    while True:
        step()
        time.sleep(0.02)
    """
    rule = """
        [[rule]]
        name = "test"
        watch = "job"
        used_above = "1MiB"
        while_training = true
        actions = [{ do = "checkpoint", timeout = "2s" }, "stop"]
    """
    config = write(tmp_path / "watch.toml", rule)
    run = devwatch("exec", "--limit", "2GiB", "--config", config, "--", *script(tmp_path, hanging))
    assert "checkpoint failed" in run.wait_for("action_finished", action="stop")["detail"]
    assert actions(run) == [("checkpoint", "timed_out"), ("stop", "skipped")]
    assert run.process.poll() is None


@pytest.mark.alone
def test_when_a_neighbour_drains_the_pool_the_job_is_saved_and_left_running(devwatch, start, tmp_path):
    rule = f'[[rule]]\nname = "stop a fast leak"\nfree_below = "{line_below_free(1200)}"\nexhausted_within = "1h"'
    run = devwatch("exec", "--config", write(tmp_path / "watch.toml", rule), "--", *TRAIN, "--steps", 100_000)
    run.wait_for_output("step 50")
    neighbour = start(*hog("--take", PLENTY, "--rate", 400))
    assert run.wait_for("action_finished", action="stop")["consumer_pid"] == neighbour.pid
    assert run.events("checkpoint_saved")[0]["exact"]
    printed = run.stdout.count("step")
    run.wait_for_output(f"step {50 * (printed + 2)}")
    assert neighbour.process.poll() is None
