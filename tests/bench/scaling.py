"""The cost of ten times the rules, devices, jobs or processes."""

import contextlib
import time

import anyio

from devwatch.config.loading import parse
from devwatch.jobs.table import ProcessTable
from devwatch.model import Job, Reading, Sample
from devwatch.policy import engine, pacing
from devwatch.sources.job import TreeMemory
from tests.bench.figures import Figure, running
from tests.support import GiB

BASE = {"rules": 10, "devices": 8, "jobs": 10}
RULE = '[[rule]]\nname = "{}"\nwatch = ["host", "gpu"]\nfree_below = "{}%"\nactions = ["stop"]\n'


def measure():
    base = min(_policy(**BASE) for _ in range(5))  # the first runs on a cold processor
    for name, count in BASE.items():
        yield Figure(
            f"a decision with {10 * count} {name}, against {count}",
            _policy(**BASE | {name: 10 * count}) / base,
            "times",
            10,
        )
    for name, few, many in zip(("a scan", "an estimate"), _processes(100), _processes(1000), strict=True):
        yield Figure(f"{name} of 1000 processes, against 100", many / few, "times", 10)


def _policy(rules, devices, jobs):
    """Half of the rules hold, so blame is worked out too."""
    text = "default_rules = false\n" + "".join(
        RULE.format(number, 10 + number % 2 * 80) for number in range(rules)
    )
    config, state = parse(text.encode(), None), {}
    sources = ["host", *(f"cuda:{index}" for index in range(devices))]
    readings = tuple(Reading(source, source, 80 * GiB, 40 * GiB) for source in sources)
    views = tuple(
        Job(str(pid), "job", pid, 0, {"host": GiB, f"cuda:{pid % devices}": GiB}) for pid in range(jobs)
    )

    def decide():
        nonlocal state
        state, _ = engine.step(state, config, Sample(now := time.monotonic(), readings, views))
        pacing.pace(state, now, 1)

    return _least_seconds(decide)


def _processes(count):
    """The seconds for a scan of the process table, and for an estimate of what the processes hold."""

    async def scan():
        table, times = ProcessTable(), []
        for _ in range(200):
            began = time.perf_counter()
            await table.scan()
            times.append(time.perf_counter() - began)
        return min(times)

    with contextlib.ExitStack() as stack:
        pids, memory = [stack.enter_context(running("sleep", 600)).pid for _ in range(count)], TreeMemory()
        return anyio.run(scan), _least_seconds(lambda: memory.estimate(pids))


def _least_seconds(work):
    times = []
    for _ in range(200):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
