"""Fills its cgroup to a share of the limit and stays there: level.py SHARE SECONDS.

With SECONDS it approaches ever more slowly, as a warming cache does, closing 63% of the gap in that time.
"""

import math
import sys
import time
from pathlib import Path

share, seconds = map(float, sys.argv[1:])
folder = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().strip().removeprefix("0::"))
CHUNK = 1 << 16


def used():
    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    reclaimable = sum(int(stat[key]) for key in ("active_file", "inactive_file"))
    return int((folder / "memory.current").read_text()) - reclaimable


limit, at_start, began, kept = int((folder / "memory.max").read_text()), used(), time.monotonic(), []
while (now := used()) < (share - 0.001) * limit:
    remaining = math.exp((began - time.monotonic()) / seconds) if seconds else 0
    wanted = share * limit - (share * limit - at_start) * remaining
    kept += [bytearray(b"x") * CHUNK for _ in range(int((wanted - now) / CHUNK))]
    time.sleep(0.05)
time.sleep(8)
print(f"at {used() / limit:.1%}\nfinished")
