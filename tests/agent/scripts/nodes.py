"""A DDP job that resumes, and prints its last weights. Files in the working directory say what goes wrong.

`leak` makes the node whose $NODE_RANK is 1 leak. `crash-N` makes rank 1 raise a memory error at step N, once, and
`crash-early` before `resume`. With `stall-N`, rank 0 hangs at that step, as it would under NCCL.
"""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from parts import fingerprint, leave_group, network, seed

import devwatch

STEPS = 100
leaked = []


def crash_if_told(when):
    if dist.get_rank() == 1 and (cue := Path(f"crash-{when}")).exists():
        cue.unlink()
        raise torch.OutOfMemoryError("raised by the test")
    if dist.get_rank() == 0 and (cue := Path(f"stall-{when}")).exists():
        cue.unlink()
        time.sleep(600)


dist.init_process_group("gloo")
seed()
model = torch.nn.parallel.DistributedDataParallel(network(buffers=False))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
crash_if_told("early")
first = devwatch.resume(model, optimizer, forget=["leaked"])
print(f"starts at {first}\n", end="")
for step in range(first, STEPS):
    seed(step * dist.get_world_size() + dist.get_rank())
    crash_if_told(step)
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    if os.environ["NODE_RANK"] == "1" and Path("leak").exists():
        leaked.append(torch.ones(4 << 20, dtype=torch.uint8))
        time.sleep(0.05)
print(f"weights {fingerprint(model.state_dict())}\n", end="")
leave_group(model)
