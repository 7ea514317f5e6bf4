"""Scripts that die on a 256 MiB GPU finish under `--spill` or `--restarts`, with the weights of a large GPU."""

import fcntl
import importlib.util
import re
import sys
from pathlib import Path

import pytest

from tests.support import MiB

SCRIPT = Path(__file__).parent / "scripts/troubles.py"
SLOW = 170  # seconds, for several starts of CUDA torch on a busy machine
# By trouble: the step that spills first, and how often the verdict says that it happened.
TROUBLES = {
    "long_batch": (4, "1 of 8 steps"),
    "evaluation": (None, "1 of 8 steps|1 evaluation"),  # a quick one may count with the step after it
    "backward_spike": (4, "1 of 8 steps"),
    "fragmentation": (4, "1 of 8 steps"),
    "never_fits": (1, "8 of 8 steps"),
    "optimizer_state": (1, "8 of 8 steps"),
    "neighbour": (4, "5 of 8 steps"),
}
PLAIN = list(TROUBLES)
if importlib.util.find_spec("transformers") and importlib.util.find_spec("accelerate"):
    TROUBLES["trainer"] = 5, "2 evaluations"  # Trainer evaluates at the end too


def small_gpu(gpu, trouble):
    return gpu(256, processes=2 if trouble == "neighbour" else 1)


def weights_in(output):
    return dict(re.findall(r"(?m)^weights (\w+) (\w+)$", output))


@pytest.fixture
def large_gpu_weights(gpu, start, tmp_path_factory, worker_id):
    """The first test that needs them computes them for all workers."""
    folder = tmp_path_factory.getbasetemp()
    with ((folder if worker_id == "master" else folder.parent) / "large-gpu-weights").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if not (output := file.read()):
            gpu(2048)
            job = start(sys.executable, SCRIPT, "--alone", *TROUBLES)
            job.wait(SLOW)
            assert weights_in(job.stdout).keys() == TROUBLES.keys(), job.stderr
            file.write(output := job.stdout)
    return weights_in(output)


@pytest.mark.timeout(2 * SLOW)
def test_each_dies_bare(gpu, start):
    small_gpu(gpu, "neighbour")
    job = start(sys.executable, SCRIPT, "neighbour")
    assert (job.wait(SLOW), "\ntorch.OutOfMemoryError: " in job.stderr) == (1, True), job.stderr

    gpu(256)
    others = TROUBLES.keys() - {"neighbour"}
    job = start(sys.executable, SCRIPT, *others)
    job.wait(SLOW)
    tracebacks = dict(re.findall(r"(?ms)^Process (\w+):$(.*?^torch.OutOfMemoryError: .*?$)", job.stderr))
    assert tracebacks.keys() == others, job.stderr
    assert not weights_in(job.stdout)
    # Each dies of the trouble that it is named for.
    assert "in evaluate" in tracebacks["evaluation"]
    assert "trainer" not in others or "in evaluation_loop" in tracebacks["trainer"]
    assert "run_backward" in tracebacks["backward_spike"]
    assert "adam.py" in tracebacks["optimizer_state"]
    assert float(re.search(r"([\d.]+) MiB is reserved by PyTorch but", tracebacks["fragmentation"])[1]) > 150


@pytest.mark.timeout(2 * SLOW)
@pytest.mark.parametrize("trouble", TROUBLES)
def test_each_finishes_under_spill(trouble, large_gpu_weights, gpu, devwatch):
    card = small_gpu(gpu, trouble)
    lag = int(not card.is_simulated)  # a real GPU may write to the spill after the step's hook has run
    job = devwatch("exec", "--spill", "384MiB", "--", sys.executable, SCRIPT, trouble)
    assert job.wait(SLOW) == 0, job.stderr
    assert weights_in(job.stdout) == {trouble: large_gpu_weights[trouble]}

    step, how_often = TROUBLES[trouble]
    [spilled], saved = job.events("spilled"), job.events("checkpoint_saved")[0]
    assert spilled["step"] - (step or 3) in range(2 if step is None else 1 + lag)
    assert MiB <= spilled["bytes"] <= 384 * MiB
    assert saved["exact"]
    assert saved["step"] == max(2, spilled["step"] + (spilled.get("phase") == "evaluation"))
    assert bool(job.events("spilling_every_step")) == (
        trouble in ("never_fits", "optimizer_state", "neighbour")
    )
    assert job.events("incident_written")[0]["verdict"] == "spilled"
    assert lag or re.search(rf"spilled +({how_often}); first seen in ", job.stderr), job.stderr
    assert ("optimizer state stayed there" in job.stderr) == (trouble == "optimizer_state")
    if trouble == "long_batch":  # three tensors of 80 MiB are alive at once
        peak = float(re.search(r"tensors took ([\d.]+) MiB on the GPU and in RAM", job.stderr)[1])
        assert 240 <= peak < 300 + card.context / MiB  # a real context includes cuBLAS's workspaces
        assert re.search(r"slowdown +a step that spilled took .* times the usual", job.stderr)


@pytest.mark.timeout(2 * SLOW)
@pytest.mark.parametrize("trouble", PLAIN)
def test_each_finishes_under_restarts_alone(trouble, large_gpu_weights, gpu, devwatch):
    small_gpu(gpu, trouble)
    job = devwatch("exec", "--restarts", 3, "--", sys.executable, SCRIPT, trouble)
    assert job.wait(SLOW) == 0, job.stderr
    assert weights_in(job.stdout) == {trouble: large_gpu_weights[trouble]}
    first, *later = [event.get("spill_bytes") for event in job.events("job_started")]
    assert first is None
    assert later == sorted(set(later))
    assert f"give `--spill {later[-1] // MiB}MiB` from the start" in job.stderr
