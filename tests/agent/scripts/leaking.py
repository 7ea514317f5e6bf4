"""`leaking.py SCRIPT [ARGUMENT...]`: runs SCRIPT, and loses $LEAK_MIB at each step once a few are done."""

import itertools
import os
import runpy
import sys
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

leaked, calls = [], itertools.count()


def leak(*_):
    if next(calls) > 3:
        leaked.append(torch.ones(int(os.environ.get("LEAK_MIB", 0)) << 20, dtype=torch.uint8))
        time.sleep(0.05)


register_optimizer_step_post_hook(leak)
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__")
