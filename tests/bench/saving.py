"""The time to write a checkpoint, beside `torch.save` with `fsync` and the disk's own time for as many bytes."""

import os
import statistics
import subprocess
import time
from pathlib import Path

from devwatch.agent.checkpoint import files
from tests.bench.figures import Figure
from tests.support import MiB

ROUNDS = 5
# Each about 1 GiB: the MiB of its tensors.
STATES = {
    "a transformer with AdamW": [148, *[6, 2, 9, 9] * 7, 10] * 3,
    "four large tensors": [256] * 4,
}


def measure():
    import torch

    for name, sizes in STATES.items():
        state = [torch.rand(size * MiB // 4) for size in sizes]
        ours, plain, disk = _rounds(torch, state, sum(sizes))
        yield Figure(f"saving {name}, {sum(sizes)} MiB", statistics.median(ours), "s")
        yield Figure("  torch.save with fsync", statistics.median(plain), "s")
        yield Figure("  dd oflag=direct", statistics.median(disk), "s")
        yield Figure("  dd's slowest round, against its fastest", max(disk) / min(disk), "times")
        ratios = (own / other for own, other in zip(ours, disk, strict=True))
        yield Figure("  the save against dd", statistics.median(ratios), "times", at_most=1.5)


def _rounds(torch, state, mebibytes):
    """The three take turns, since a disk's speed drifts."""
    path = Path("saved.pt")

    def ours():
        files.write(state, path, lambda _: None)

    def plain():
        with path.open("wb") as file:
            torch.save(state, file)
            os.fsync(file.fileno())

    def disk():
        options = ["bs=8M", f"count={mebibytes // 8}", "oflag=direct", "conv=fsync", "status=none"]
        subprocess.run(["dd", "if=/dev/zero", f"of={path}", *options], check=True)

    def seconds(write):
        os.sync()
        start = time.perf_counter()
        write()
        elapsed = time.perf_counter() - start
        path.unlink()
        return elapsed

    return zip(*([seconds(write) for write in (ours, plain, disk)] for _ in range(ROUNDS)), strict=True)
