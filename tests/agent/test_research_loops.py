"""Interrupted anywhere, a loop ends with the weights of an unbroken run, or is told why it will not."""

import random

import pytest

from tests.agent.outputs import load

EXACT = [
    *(
        "plain",
        "accumulation",
        "gan",
        "five_critic_updates",
        "critic_updates_last",
        "inner_optimizer",
        "lbfgs",
    ),
    *("validation_without_no_grad", "validation_in_training_mode", "diffusion", "ema", "k_fold", "sweep"),
]
# These do not find their place in the data again.
TOLD = {"epochs_from_the_start": "does not use the step", "shuffled_epochs": "the first batch after resuming"}


@pytest.mark.parametrize("loop", [*EXACT, *TOLD])
def test_no_loop_is_wrong_in_silence(loop, job, interrupted):
    assert (unbroken := job("research.py", loop)).wait() == 0, unbroken.stderr
    crash, *sigterms = random.Random(loop).sample(range(14, 42), 4)
    for place in sigterms:
        weights, steps, said = interrupted("research.py", loop, "sigterm", place)
        assert len(steps) == 1, (place, said)
        assert weights == unbroken.stdout or (loop in TOLD and TOLD[loop] in said), (place, steps, said)
        assert loop in TOLD or not said or loop in ("k_fold", "sweep")
    weights, _, said = interrupted("research.py", loop, "crash", crash)
    assert weights == unbroken.stdout or "the job crashed" in said


def test_averaged_weights_are_named_and_a_whole_step_is_preferred(job, supervisor, tmp_path):
    for order in ("sigterm 10", "crash 9"):  # the second is in a validation
        (tmp_path / "interrupt").write_text(order)
        assert job("research.py", "ema", save_on_sigterm=True).wait() != 0
    exact, swapped = map(load, supervisor.checkpoints())
    assert "not the trained ones" in swapped["missing"][-1]
    assert job("research.py", "ema").wait() == 0
    assert supervisor.events("checkpoint_resumed")[-1]["step"] == exact["step"] < swapped["step"]


def test_inexact_saves_do_not_displace_the_last_exact_one(job, supervisor, tmp_path):
    for order in ("sigterm 10", "crash 5", "crash 5", "crash 5"):
        (tmp_path / "interrupt").write_text(order)
        assert job("research.py", "plain", save_on_sigterm=True).wait() != 0
    assert [load(file)["exact"] for file in supervisor.checkpoints()] == [True, False, False]
