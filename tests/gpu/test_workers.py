"""Replacing the workers of a DataLoader that pins its batches."""

import json
import sys

from tests.agent.supervisor import SCRIPTS
from tests.gpu.jobs import rule


def test_the_batches_stay_the_same_and_pinned(gpu, devwatch, tmp_path):
    gpu(256)
    config = rule(tmp_path, "host", ["restart_workers"], cooldown="1s")
    run = devwatch(
        "exec", "--config", config, "--", sys.executable, SCRIPTS / "loader_workers.py", "pinned", 1, 9
    )
    assert run.wait() == 0, run.stderr
    plain, restarted = (json.loads(line) for line in run.stdout.splitlines() if line.startswith("{"))
    assert (restarted["digest"], restarted["pinned"]) == (plain["digest"], True)
    assert restarted["workers"] >= 6
