"""A loop over epochs goes on, on a GPU, from the middle of one."""

import signal
import sys

import pytest

from tests.support import REPOSITORY

pytestmark = pytest.mark.usefixtures("bystander")

EPOCHS = [sys.executable, REPOSITORY / "examples/epochs.py", "--leak", 1]


def test_pre_empted_twice_it_ends_with_the_same_weights(gpu, devwatch, start):
    gpu(256, processes=2)
    unbroken = start(*EPOCHS)
    for epoch in (1, 2, None):
        run = devwatch("exec", "--name", "epochs", "--save-on", "SIGTERM", "--", *EPOCHS)
        if epoch:
            run.wait_for_output(f"epoch {epoch}, batch 20")
            run.process.send_signal(signal.SIGTERM)
        assert (run.wait() == 0) == (epoch is None), run.stderr
    (resumed,) = run.events("checkpoint_resumed")
    assert 61 < resumed["step"] < 122
    assert unbroken.wait() == 0
    assert run.stdout.splitlines()[-1] == unbroken.stdout.splitlines()[-1]
