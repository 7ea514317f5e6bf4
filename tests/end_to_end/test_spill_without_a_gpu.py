"""`--spill` under the CPU's torch. tests/gpu has the rest."""

import sys

from tests.support import write

SCRIPT = """
    import subprocess, sys, torch
    print("computed", torch.ones(3).sum().item())
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
"""


def test_it_says_once_that_it_cannot_work_and_runs_the_job(devwatch, tmp_path):
    environ = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}  # in case this torch is a CUDA build
    run = devwatch(
        "exec", "--spill", "1GiB", "--", sys.executable, write(tmp_path / "job.py", SCRIPT), env=environ
    )
    assert (run.wait(), run.stdout) == (0, "computed 3.0\n")
    [warning] = run.events("spill_unavailable")
    assert warning["detail"].startswith("the job runs without --spill: it ")
    assert not (tmp_path / "devwatch-output").exists()
