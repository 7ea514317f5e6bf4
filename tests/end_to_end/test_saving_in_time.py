"""The supervisor's side of a checkpoint: its deadlines, and what follows from its outcome."""

import sys

import pytest

from tests.agent.outputs import load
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


LEAK = "kept.append(torch.ones(1 << 18)), time.sleep(0.02)"
LEAKS = {
    "post-processing": f"while True: {LEAK}",
    "accumulation": f"while True: model(torch.ones(4)).sum().backward(), {LEAK}",
    "fast evaluation": "torch.set_grad_enabled(False)\n"
    "    while True: kept.append((model(torch.ones(4)), torch.ones(1 << 18))), time.sleep(0.005)",
    "vmap": "from torch.func import functional_call, grad, vmap\n"
    "    each = vmap(grad(lambda weights, x: functional_call(model, weights, x).sum()), (None, 0))\n"
    f"    while True: each(dict(model.named_parameters()), torch.ones(8, 4)), {LEAK}",
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_leak_that_reaches_no_boundary_leaves_the_last_whole_step(leak, devwatch, tmp_path):
    job = script(tmp_path, f"    print(model.weight.tolist())\n    {LEAKS[leak]}")
    run = devwatch("exec", "--limit", "500MiB", "--", *job)
    assert run.wait() == 75
    saved = load(run.events("checkpoint_saved")[-1]["path"])
    assert (saved["step"], saved["exact"], saved["torn"]) == (2, False, False)
    assert f"{saved['models'][0]['weight'].tolist()}\n" == run.stdout


def test_a_launch_script_that_replaces_pythonpath_is_warned_of_at_once(devwatch, tmp_path):
    run = devwatch("exec", "--", "env", "PYTHONPATH=.", *script(tmp_path, "    time.sleep(600)"))
    assert "PYTHONPATH=.:$PYTHONPATH" in run.wait_for("checkpoint_warning")["detail"]
