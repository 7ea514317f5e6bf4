"""`make bench-gpu`: what `--spill` costs a step that fits. Needs a CUDA build of torch and a quiet machine."""

import os
import subprocess
import sys
import tempfile

from tests.bench import job_cost

FLAGS = ["--spill", "256MiB"]
PROBE = "import torch; torch.ones(1).cuda(); torch.ones(1).cuda(); print(torch.cuda.get_device_name())"

with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
    os.chdir(scratch)
    os.environ["DEVWATCH_SOCKET"] = f"{scratch}/daemon.sock"
    # The figures would mean nothing if the job ran without its spill.
    probe = subprocess.run(
        [*job_cost.EXEC, "-v", *FLAGS, "--", sys.executable, "-c", PROBE], stderr=subprocess.PIPE, check=False
    )
    if b"spill_ready" not in probe.stderr:
        sys.exit(f"there is no spill here:\n{probe.stderr.decode()}")
    for benchmark in (job_cost.hook_cost, job_cost.step_overhead):
        for figure in benchmark("cuda", FLAGS):
            print(figure, flush=True)
