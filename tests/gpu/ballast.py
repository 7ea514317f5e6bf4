"""Fills this process's GPU until MIB are free, and holds that until it is killed: `python ballast.py MIB`."""

import signal
import sys

import torch

free, _ = torch.cuda.mem_get_info()
wanted = int(sys.argv[1]) << 20
assert free >= wanted, f"only {free >> 20} MiB of the GPU are free"
ballast = torch.empty(free - wanted, dtype=torch.uint8, device="cuda")
print("full", flush=True)
signal.pause()
