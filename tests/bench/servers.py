"""Requests that fail while a leaking server's workers are replaced: by devwatch, and by the servers' own options.

Every case runs at the same time, with two workers of a FastAPI app that takes 10 s to load. The servers' own options
are tuned to this very leak, for the same memory. devwatch has its default rules. For a leak on a GPU:

    .venv-gpu/bin/python -m tests.bench.servers --gpu gunicorn uvicorn granian
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.bench.figures import Figure
from tests.gpu import simulator
from tests.support import DEVWATCH, MiB
from tests.support import servers as support

REPLACEMENTS, LOAD_SECONDS, PER_SECOND, KEEP_KIB = 10, 10, 8, 512
LIMIT_MIB, GPU_MIB = 230, 256
APP = support.app_settings(load_seconds=LOAD_SECONDS, weights_mib=8, keep_kib=KEEP_KIB)
# Each worker may gain about 55 MiB. granian stops the old worker a fixed time after it has started the new one.
TUNED = {
    "gunicorn": ["--max-requests", 90, "--max-requests-jitter", 40],
    "granian": ["--workers-max-rss", 90, "--rss-sample-interval", 1, "--respawn-interval", LOAD_SECONDS + 5],
}
OPTIONS = {"uvicorn": ["--timeout-worker-healthcheck", 10]}  # near its default, which a busy machine can miss
LONGEST_SECONDS = 900


class Outcome(NamedTuple):
    load: support.Load
    replacements: int
    peak: int  # of RAM
    events: list

    @property
    def verdict(self):
        return next((e["summary"] for e in self.events if e["event"] == "incident_written"), "")


def serve(server, *options, guard=None, env=APP, per_second=PER_SECOND, keep_alive=False, until=REPLACEMENTS):
    """Loads a server until so many new workers have loaded. `guard` has the flags of `exec`, or is None."""
    with contextlib.ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), support.free_port()
        wrapper = [] if guard is None else [*DEVWATCH, "exec", "--log-file", "log", *guard, "--"]
        process = subprocess.Popen(
            list(map(str, [*wrapper, *support.command(server, port, *OPTIONS.get(server, ()), *options)])),
            cwd=folder,
            env=os.environ | env | {"TMPDIR": str(folder)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.callback(_end, process)
        first, peak, deadline = set(), 0, time.monotonic() + LONGEST_SECONDS
        while len(first - {None}) < 2 and process.poll() is None and time.monotonic() < deadline:
            first.add(support.answering_pid(port))
            time.sleep(0.2)
        with support.Load(port, per_second, keep_alive=keep_alive) as load:
            while (new := len(list(folder.glob("loaded-*"))) - 2) < until and time.monotonic() < deadline:
                if process.poll() is not None:
                    break
                peak = max(peak, support.held_by(process.pid, itself=guard is None))
                time.sleep(1)
        lines = (folder / "log").read_text().split("\n")[:-1] if wrapper else []
        return Outcome(load, new, peak, list(map(json.loads, lines)))


def measure():
    cases = {}
    with ThreadPoolExecutor(10) as threads:
        for keep_alive in (False, True):
            how = "keep-alive" if keep_alive else "no keep-alive"
            for server in support.SERVERS:
                guard = ["--limit", f"{LIMIT_MIB}MiB"]
                run = threads.submit(serve, server, guard=guard, keep_alive=keep_alive)
                cases[f"{server} under devwatch, {how}"] = run, not keep_alive
                time.sleep(2)  # so that they do not all start, or replace a worker, at the same moment
            for server, options in TUNED.items():
                run = threads.submit(serve, server, *options, keep_alive=keep_alive)
                cases[f"{server} {options[0]}, {how}"] = run, False
    for name, (run, must_lose_none) in cases.items():
        yield from figures(name, run.result(), must_lose_none=must_lose_none)


def on_gpu(servers):
    """Each server has a simulated GPU of its own."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch, ThreadPoolExecutor() as threads:
        built, runs = simulator.build(Path(scratch)), {}
        for server in servers:
            gpu = simulator.variables(built, tempfile.mkdtemp(dir=scratch), GPU_MIB)
            env = APP | gpu | support.app_settings(device="cuda")
            runs[server] = threads.submit(serve, server, guard=[], env=env, per_second=PER_SECOND / 2)
        for server, run in runs.items():
            yield from figures(f"{server} under devwatch, on a GPU", run.result(), must_lose_none=True)


def figures(name, outcome, *, must_lose_none):
    load = outcome.load
    requests = len(load.answers) + len(load.failures)
    yield Figure(f"{name}: replaced", outcome.replacements, "workers", at_least=REPLACEMENTS)
    of_all = " ".join([f"of {requests}", *sorted(set(load.failures))])
    yield Figure("  failed", len(load.failures), of_all, at_most=0 if must_lose_none else None)
    yield Figure("  slowest request", load.slowest, "s")
    yield Figure("  most RAM", outcome.peak / MiB, "MiB")
    if outcome.events:
        yield Figure("  the verdict has the line", support.LEAKING_LINE in outcome.verdict, "", at_least=1)


def _end(process):
    """The process leads a group of its own."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", nargs="+", choices=support.SERVERS, required=True)
    for figure in on_gpu(parser.parse_args().gpu):
        print(figure, flush=True)
