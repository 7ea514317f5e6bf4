"""Reading what the test jobs print and save."""

import torch

from tests.agent.scripts.parts import fingerprint
from tests.support import wait_until


def load(path):
    return torch.load(path, weights_only=True)


def fingerprints(running):
    """By step."""
    lines = (line.split() for line in running.stdout.split("\n")[:-1])
    return {int(words[0]): words[1] for words in lines if len(words) == 2 and words[0].isdecimal()}


def wait_for_step(running, step):
    wait_until(lambda: step in fingerprints(running), lambda: f"step {step}:\n{running.stderr}")


def assert_goes_on_alike(resumed, original, step):
    assert resumed.wait() == 0, resumed.stderr
    expected = fingerprints(original)
    assert fingerprints(resumed) == {later: expected[later] for later in range(step + 1, step + 6)}


def assert_holds_its_step(saved, running):
    """For jobs made with `parts.simple`."""
    assert fingerprint({"weight": saved["models"][0]["0.weight"]}) == fingerprints(running)[saved["step"]]
