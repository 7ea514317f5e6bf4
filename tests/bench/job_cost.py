"""What `exec` costs its job."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.bench.figures import BARE_IMPORTS, DEVWATCH, Figure
from tests.support import write

STARTS, PAIRS, TURNS = 30, 4, 30
# Takes 20 steps for each line of input, and prints their mean time.
TRAINER = """
    import sys, time, torch
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(6)])
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(96, 512)
    for _ in sys.stdin:
        began = time.perf_counter()
        for _ in range(20):
            optimizer.zero_grad(set_to_none=False)
            model(batch).square().mean().backward()
            optimizer.step()
        print((time.perf_counter() - began) / 20, flush=True)
"""


def start_delay():
    def until_it_runs(*wrapper):
        began = time.time_ns()
        return (
            int(subprocess.check_output([*wrapper, "date", "+%s%N"], stderr=subprocess.DEVNULL)) - began
        ) / 1e6

    def importing():
        timed = (
            f"import time; began = time.perf_counter(); {BARE_IMPORTS}; print(time.perf_counter() - began)"
        )
        return 1000 * float(subprocess.check_output([sys.executable, "-c", timed]))

    rounds = [(until_it_runs(DEVWATCH, "exec", "--") - until_it_runs(), importing()) for _ in range(STARTS)]
    delay, imports = map(statistics.median, zip(*rounds, strict=True))
    yield Figure("the imports alone", imports, "ms")
    yield Figure("delay of the job's start under exec", delay, "ms", imports / 2)


def step_overhead():
    """Two trainers take turns on one core, so that a drift in the machine's speed hits both alike."""
    core = str(max(os.sched_getaffinity(0)))
    trainer = ["taskset", "-c", core, sys.executable, write(Path("trainer.py"), TRAINER)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    slowdowns, steps = [], []
    for _ in range(PAIRS):
        with (
            subprocess.Popen(trainer, **pipes) as bare,
            subprocess.Popen([DEVWATCH, "exec", "--", *trainer], **pipes) as guarded,
        ):
            turns = [(_turn(bare), _turn(guarded)) for _ in range(TURNS + 3)][3:]
        steps += [alone for alone, _ in turns]
        slowdowns.append(100 * (statistics.median(watched / alone for alone, watched in turns) - 1))
    yield Figure("training step, bare", 1000 * statistics.median(steps), "ms")
    yield Figure(f"slowdown under exec, mean of {PAIRS} pairs", statistics.mean(slowdowns), "%", 0.5)
    yield Figure("  its standard error", statistics.stdev(slowdowns) / PAIRS**0.5, "%")


def _turn(trainer):
    print(file=trainer.stdin, flush=True)
    return float(trainer.stdout.readline())
