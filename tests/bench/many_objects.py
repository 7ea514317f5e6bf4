"""A healthy job with 12 million small lists, which two forked DataLoader workers share."""

import statistics
import subprocess
import sys
from pathlib import Path

from tests.bench.figures import DEVWATCH, Figure
from tests.support import write

RUNS = 3
# Prints the seconds that its first two steps took, and the most MiB that its processes held together.
TRAINER = """
    import gc, time, psutil, torch
    gc.disable()
    rows = [[number] for number in range(12_000_000)]
    gc.freeze()
    gc.enable()
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(torch.randn(400, 8), batch_size=8, num_workers=2)
    seconds, sizes, own = [], [], psutil.Process()
    for step, batch in enumerate(loader):
        began = time.perf_counter()
        model(batch).sum().backward()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
        if step % 10 == 5:
            sizes.append(sum(process.memory_full_info().pss for process in (own, *own.children())))
        time.sleep(0.1)
    assert gc.get_freeze_count() > 12_000_000
    print(sum(seconds[:2]), max(sizes) / 2**20)
"""


def measure():
    trainer = [sys.executable, write(Path("lists.py"), TRAINER)]
    guard = [DEVWATCH, "exec", "--limit", "2000MiB", "--"]
    runs = [(*_run(trainer), *_run([*guard, *trainer])) for _ in range(RUNS)]
    bare_seconds, bare_size, seconds, size = map(statistics.median, zip(*runs, strict=True))
    yield Figure("12 million lists, bare: memory", bare_size, "MiB")
    yield Figure("  added under exec", 100 * (size / bare_size - 1), "%", 2)
    yield Figure("  added to the first two steps", 1000 * (seconds - bare_seconds), "ms", 200)


def _run(command):
    return map(float, subprocess.check_output(command, stderr=subprocess.DEVNULL).split())
