"""Jobs that end well only if the guard gets it right, and a way to run one in the guest."""

import json
import shlex
from typing import NamedTuple

CGROUP_MIB = 400
SAVES = "--on-term save --save-seconds 2"
HOG = "python3 /var/tmp/hog.py job"


class Scenario(NamedTuple):
    command: str
    ending: str  # "saved", "killed" or "finished"
    in_cgroup: bool = True


SCENARIOS = {
    "steady leak, cgroup": Scenario(f"{HOG} {SAVES} --take 2000 --rate 20", "saved"),
    "burst, cgroup": Scenario(f"{HOG} {SAVES} --take 2000 --rate 0", "saved"),
    "leaking workers, cgroup": Scenario(f"{HOG} {SAVES} --take 2000 --rate 60 --workers 2", "saved"),
    "steady leak, host": Scenario(f"{HOG} {SAVES} --take 2000 --rate 40", "saved", in_cgroup=False),
    "burst, host": Scenario(f"{HOG} {SAVES} --take 2000 --rate 0", "saved", in_cgroup=False),
    "leaking workers, host": Scenario(
        f"{HOG} {SAVES} --take 2000 --rate 80 --workers 2", "saved", in_cgroup=False
    ),
    "filling shm": Scenario(f"{HOG} {SAVES} --take 2000 --rate 40 --into shm", "saved", in_cgroup=False),
    "workers that fill shm through mmap": Scenario(
        f"{HOG} {SAVES} --take 2000 --rate 20 --into mapped-shm --workers 2", "saved", in_cgroup=False
    ),
    "leak with no handler": Scenario(f"{HOG} --take 2000 --rate 20", "killed"),
    "slow leak with no handler, host": Scenario(
        f"{HOG} --start 650 --take 2000 --rate 3", "killed", in_cgroup=False
    ),
    "fast ramp to 96%": Scenario("python3 level.py 0.96 0", "finished"),
    "deaf to SIGTERM": Scenario(f"{HOG} --on-term ignore --take 2000 --rate 40", "killed"),
    "page-cache flood": Scenario(
        "sh -c 'head -c 700M /dev/zero > job.bin; cat job.bin > /dev/null; echo finished'", "finished"
    ),
    "workers that share memory": Scenario(f"{HOG} {SAVES} --start 200 --workers 6 --stay 8", "finished"),
    "fast ramp to 80%": Scenario("python3 level.py 0.80 0", "finished"),
    "slow approach to 97%": Scenario("python3 level.py 0.97 12", "finished"),
    "flood of directory entries": Scenario("python3 dentries.py 1000000", "finished"),
    "data set staged in shm": Scenario(
        f"{HOG} {SAVES} --take 380 --rate 0 --into shm --stay 8", "finished", in_cgroup=False
    ),
}


class Outcome(NamedTuple):
    ending: str
    status: int
    events: list
    output: str


def run_job(guest, command, *, in_cgroup=True, wrapper="", memory=CGROUP_MIB):
    """Runs `command` as the unit `job`, and says how it ended."""
    limit = f"-p MemoryMax={memory}M" if in_cgroup else ""
    kills_before = guest.oom_kills()
    status, _ = guest.attempt(
        f"systemd-run --quiet --wait --collect --unit=job -d -p OOMPolicy=continue -p RuntimeMaxSec=600 {limit} "
        f"-p StandardOutput=truncate:/root/job.out -p StandardError=inherit {wrapper} {command}"
    )
    output = guest.run("cat job.out")
    if guest.oom_kills() > kills_before:
        ending = "killed by the kernel"
    else:
        ending = next((word for word in ("saved", "finished") if word in output.split("\n")), "killed")
    return Outcome(ending, status, events_in(guest, "job.jsonl"), output)


def under_exec(guest, command, **options):
    return run_job(
        guest, command, wrapper="/opt/devwatch/bin/devwatch exec --log-file job.jsonl --", **options
    )


def events_in(guest, path):
    return [
        json.loads(line) for line in guest.run(f"cat {shlex.quote(path)} 2>/dev/null || true").splitlines()
    ]
