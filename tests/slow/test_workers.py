"""The leaking DataLoader workers of frameworks, and of each rank, are replaced with no change to the result."""

import re
import sys

import pytest

from tests.agent.supervisor import SCRIPTS
from tests.slow.test_rescue import ENVIRON, torchrun

pytestmark = [pytest.mark.usefixtures("bystander"), pytest.mark.timeout(600)]


@pytest.mark.parametrize(
    ("kind", "limit"), [("trainer", "900MiB"), ("lightning", "900MiB"), ("ddp", "1400MiB")]
)
def test_it_finishes_with_the_weights_of_an_unlimited_run(kind, limit, devwatch, start):
    def command(leak):
        launcher = torchrun("--nproc-per-node=2") if kind == "ddp" else [sys.executable]
        return [*launcher, SCRIPTS / "leaky_frameworks.py", kind, leak]

    unlimited = start(*command(0), env=ENVIRON)
    run = devwatch("exec", "--limit", limit, "--", *command(7), env=ENVIRON)
    assert (run.wait(400), unlimited.wait()) == (0, 0), run.stderr + unlimited.stderr
    assert len(run.events("workers_restarted")) >= 2
    weights, expected = (re.findall(r"weights \w+", job.stdout) for job in (run, unlimited))
    assert weights == expected != []
