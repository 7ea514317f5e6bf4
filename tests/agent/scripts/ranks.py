"""`ranks.py ddp|fsdp1|fsdp2|own|pipeline [stateless] [lose-loader]`, on each rank. Otherwise as loops.py."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from parts import batch, fingerprint, leave_group, network, paced, seed

dist.init_process_group("gloo")
rank, kind = dist.get_rank(), sys.argv[1]
seed()
model = network(buffers=False)
if kind == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
elif kind == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
elif kind == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
optimizer = (torch.optim.SGD if "stateless" in sys.argv else torch.optim.AdamW)(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
seed(rank + 1)

numbers = paced(count=10**9)
if Path("resume").exists():
    import devwatch

    numbers = paced(devwatch.resume(model, optimizer, scheduler), 5)
for number in numbers:
    if kind != "pipeline":
        model(batch()).square().mean().backward()
    elif rank == 0:
        dist.send((hidden := model(batch())).detach(), 1)
        dist.recv(gradient := torch.empty(4, 8), 1)
        hidden.backward(gradient)
    else:
        dist.recv(hidden := torch.empty(4, 8), 0)
        model(hidden.requires_grad_()).square().mean().backward()
        dist.send(hidden.grad, 0)
    if kind == "own":  # ranks with weights of their own
        dist.barrier()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    print(f"{number + 1} {fingerprint(dict(model.named_parameters()))}\n", end="")
    if Path(f"crash-{rank}").exists():
        raise torch.OutOfMemoryError("raised by the test")
    if number == 20 and "lose-loader" in sys.argv:
        raise RuntimeError("DataLoader worker (pid 1) is killed by signal: Terminated.")
leave_group(model)
