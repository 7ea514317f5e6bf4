"""The cost of ten times the rules, devices, jobs or processes."""

import contextlib
import statistics
import time

import anyio

from devwatch.config.loading import parse
from devwatch.model import Job, Reading, Sample
from devwatch.policy import engine, pacing
from devwatch.processes.table import ProcessTable
from devwatch.sources.job import TreeMemory
from tests.bench.figures import Figure, running
from tests.support import GiB

ROUNDS = 60
BASE = {"rules": 10, "devices": 8, "jobs": 10}
RULE = '[[rule]]\nname = "{}"\nwatch = ["host", "gpu"]\nfree_below = "{}%"\nactions = ["stop"]\n'


def measure():
    for name, count in BASE.items():
        ratio = _ratio(_policy(**BASE), _policy(**BASE | {name: 10 * count}))
        yield Figure(f"a decision with {10 * count} {name}, against {count}", ratio, "times", 10)
    with contextlib.ExitStack() as stack:
        pids = [stack.enter_context(running("sleep", 600)).pid for _ in range(1000)]
        ratio = _ratio(lambda: TreeMemory().estimate(pids[:100]), lambda: TreeMemory().estimate(pids))
    yield Figure("an estimate of what 1000 processes hold, against 100", ratio, "times", 10)
    yield Figure("a scan with 1000 more processes, against 100", _scan(1000) / _scan(100), "times", 10)


def _ratio(small, large):
    """They take turns, with a sleep before each as between samples, since the machine's speed drifts."""
    return statistics.median(_seconds(large) / _seconds(small) for _ in range(ROUNDS))


def _seconds(work):
    time.sleep(pacing.STEADY_GAP)
    began = time.thread_time()
    work()
    return time.thread_time() - began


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

    decide()
    return decide


def _scan(count):
    async def scan():
        table, times = ProcessTable(), []
        for _ in range(ROUNDS):
            await anyio.sleep(pacing.STEADY_GAP)
            began = time.thread_time()
            await table.scan()
            times.append(time.thread_time() - began)
        return statistics.median(times)

    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(running("sleep", 600))
        return anyio.run(scan)
