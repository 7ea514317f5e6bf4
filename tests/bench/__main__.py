"""`make bench`, or `python -m tests.bench NAME...` for some of it. Needs root and a quiet machine."""

import os
import sys
import tempfile

from tests.bench import delay, fastest_leak, footprint, job_cost, scaling

BENCHMARKS = {
    "delay": delay.measure,
    "idle": footprint.idle,
    "steady": footprint.steady,
    "flat": footprint.flat,
    "start": job_cost.start_delay,
    "step": job_cost.step_overhead,
    "scaling": scaling.measure,
    "leak": fastest_leak.measure,
}

names = sys.argv[1:] or list(BENCHMARKS)
if unknown := set(names) - BENCHMARKS.keys():
    sys.exit(f"no benchmark {', '.join(unknown)}; there are: {', '.join(BENCHMARKS)}")
with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
    os.chdir(scratch)
    os.environ["DEVWATCH_SOCKET"] = f"{scratch}/daemon.sock"
    for name in names:
        for figure in BENCHMARKS[name]():
            print(figure, flush=True)
