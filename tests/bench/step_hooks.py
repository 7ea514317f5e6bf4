"""A job that prints what the agent adds to its first optimizer step, in ms, and to every one, in µs."""

import statistics
import sys
import time
import timeit

import torch

import devwatch

CALLS, ROUNDS = 1000, 200


class Idle(torch.optim.Optimizer):
    def step(self):
        pass


def microseconds(optimizer):
    return timeit.timeit(optimizer.step, number=CALLS, timer=time.thread_time) / CALLS * 1e6


def cost_of_hooks(optimizer):
    """With and without them back to back, because the machine's speed drifts."""
    module = sys.modules["torch.optim.optimizer"]
    tables = [module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks]
    hooked, hooks = microseconds(optimizer), [table.popitem() for table in tables]
    bare = microseconds(optimizer)
    for table, hook in zip(tables, hooks, strict=True):
        table.update([hook])
    return hooked - bare


if __name__ == "__main__":
    optimizer = Idle([torch.ones(1)], {})
    devwatch.attach()
    first = timeit.timeit(optimizer.step, number=1)
    every = statistics.median(cost_of_hooks(optimizer) for _ in range(ROUNDS))
    print(first * 1e3, every)
