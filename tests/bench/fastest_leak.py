"""In the guest: the fastest leak at which a job, whose SIGTERM handler needs 2 s, is still saved."""

from tests.bench.figures import Figure
from tests.system.guest import booted
from tests.system.scenarios import HOG, SAVES, run_job, under_exec

RATES = (200, 100, 50, 25, 12)  # MiB a second, tried after full speed
TRIES = 2  # a rate counts if every try is saved
PEERS = ("earlyoom", "nohang")  # at Debian's settings
FULL_SPEED = """import time
began = time.time()
kept = [bytearray(b'x') * 2**20 for _ in range(500)]
print(500 / (time.time() - began))"""


def measure():
    with booted() as guest:
        full_speed = max(float(guest.run(f'python3 -c "{FULL_SPEED}"')) for _ in range(3))
        yield Figure("the fastest that the guest can allocate", full_speed, "MiB/s")
        for place, in_cgroup in (("host", False), ("cgroup", True)):
            best_peer = 0
            for peer in PEERS:
                guest.run(f"systemctl start {peer}; sleep 8")
                rate = _fastest(guest, run_job, in_cgroup, full_speed)
                guest.run(f"systemctl stop {peer}")
                best_peer = max(best_peer, rate)
                yield Figure(f"fastest leak saved, {place}: {peer}", rate, "MiB/s")
            ours = _fastest(guest, under_exec, in_cgroup, full_speed)
            yield Figure(
                f"fastest leak saved, {place}: devwatch",
                ours,
                "MiB/s",
                at_least=min(2 * best_peer, full_speed) or full_speed,  # twice nothing is no target
            )


def _fastest(guest, run, in_cgroup, full_speed):
    def is_saved(rate):
        guest.attempt("rm -f job.*")
        return run(guest, f"{HOG} {SAVES} --take 2000 --rate {rate}", in_cgroup=in_cgroup).ending == "saved"

    for rate in (0, *(rate for rate in RATES if rate < full_speed)):
        if all(is_saved(rate) for _ in range(TRIES)):
            return rate or full_speed
    return 0
