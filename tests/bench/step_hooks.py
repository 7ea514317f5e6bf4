"""A job under `exec` that weighs the agent from inside, where no difference between two processes gets in.

It prints the ms added to its first step; the µs added to every step, and a step's ms; and the shares of a core, in
percent, that the agent's thread and the supervisor take.
"""

import os
import statistics
import sys
import threading
import time
import timeit

import torch

from tests.bench.figures import cpu_seconds

ROUNDS = 1000

torch.set_num_threads(1)
model = torch.nn.Sequential(*[torch.nn.Linear(128, 128) for _ in range(6)]).to(sys.argv[1])
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(1024, 128).to(sys.argv[1])
optimizers = sys.modules["torch.optim.optimizer"]
tables = [optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks]


def update_seconds():
    """The hooks run on caches that the passes have just emptied."""
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    return timeit.timeit(optimizer.step, number=1)


def cost_of_hooks():
    hooked, hooks = update_seconds(), [table.popitem() for table in tables]
    bare = update_seconds()
    for table, hook in zip(tables, hooks, strict=True):
        table.update([hook])
    return hooked - bare


def agent_seconds():
    """It is the only other thread that runs Python between steps. On a GPU, autograd has one too."""
    others = sys._current_frames().keys() - {threading.get_ident()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in others)


def clocks():
    return time.monotonic(), agent_seconds(), cpu_seconds(os.getppid())


first, before = update_seconds(), clocks()
every = statistics.median(cost_of_hooks() for _ in range(ROUNDS))
elapsed, agent, supervisor = (now - then for now, then in zip(clocks(), before, strict=True))
print(first * 1e3, every * 1e6, elapsed / ROUNDS / 2 * 1e3, 100 * agent / elapsed, 100 * supervisor / elapsed)
