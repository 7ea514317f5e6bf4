"""Advice on the batch size is tested by following it."""

import math
import re
import sys
from pathlib import Path

import pytest

from tests.gpu.jobs import needs, said, verdict_of

pytestmark = pytest.mark.usefixtures("bystander")

MODELS = sys.executable, Path(__file__).with_name("scripts") / "models.py"


@pytest.mark.parametrize(("model", "too_many"), [("mlp", 10_000), ("resnet", 320), ("gpt2", 24)])
def test_the_advised_batch_fits_and_is_near_the_largest(model, too_many, gpu, devwatch, start):
    needs(*["transformers"] * (model == "gpt2"))
    gpu(160)
    run = devwatch("exec", "--spill", "512MiB", "--", *MODELS, model, too_many)
    verdict = verdict_of(run)
    assert (run.wait(), verdict.kind) == (0, "spilled"), run.stderr
    assert said(run, "sizes").items() <= dict(verdict.evidence.device_memory.parts()).items()

    advice = re.search(r"size of (\d+) or less.* (\d+), with gradients accumulated over (\d+)", run.stderr)
    assert advice, run.stderr
    most, smaller, turns = map(int, advice.groups())
    print(model, advice[0])
    assert smaller <= most
    assert too_many <= smaller * turns < too_many + turns
    assert start(*MODELS, model, most, 2).wait() == 0
    too_large = start(*MODELS, model, math.floor(most / 0.7) + 1)
    assert (too_large.wait(), "CUDA out of memory" in too_large.stderr) == (1, True)
