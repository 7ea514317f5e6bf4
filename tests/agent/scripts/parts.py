"""What the test jobs share. None of it knows of devwatch."""

import atexit
import collections
import hashlib
import itertools
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn


def seed(value=0):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def network(*, buffers=True):
    norm = nn.BatchNorm1d(16) if buffers else nn.Identity()
    return nn.Sequential(nn.Linear(8, 16), norm, nn.Dropout(0.2), nn.Linear(16, 8))


def batch():
    return torch.randn(4, 8) * random.random() + np.random.rand()


def fingerprint(*states):
    digest = hashlib.sha256()
    for state in states:
        for tensor in state.values():
            local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            digest.update(local.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def paced(first=0, count=None):
    """Step numbers, slowly. A file named `finish` ends an endless run."""
    for step in itertools.count(first) if count is None else range(first, first + count):
        if count is None and Path("finish").exists():
            return
        time.sleep(0.005)
        yield step


def simple():
    """A model, its optimizer, and a function that takes one step and prints the weights' fingerprint."""
    seed()
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    numbers = itertools.count(1)

    def take_step():
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        optimizer.step()
        print(next(numbers), fingerprint({"weight": model[0].weight}))

    return model, optimizer, take_step


def summary(kept):
    """Text that differs if anything in `kept` does."""
    if isinstance(kept, nn.Module):
        return summary(kept.state_dict())
    if isinstance(kept, torch.Tensor | np.ndarray):
        return fingerprint({"": torch.as_tensor(kept)})[:12]
    if isinstance(kept, dict):
        return f"{{{', '.join(f'{key}: {summary(value)}' for key, value in kept.items())}}}"
    if isinstance(kept, list | tuple | collections.deque):
        return f"[{', '.join(map(summary, kept))}]"
    return kept.read_text().replace("\n", "|") if isinstance(kept, Path) else repr(kept)


class Quantised(torch.nn.Linear):
    """Like bitsandbytes' Linear4bit, it saves a key that it does not load."""

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.absmax"] = torch.ones(1)


def leave_group(model):
    """torch can deadlock if freeing a DDP model frees its gloo group, and `runpy` frees a script's variables."""
    atexit.register(id, model)  # only to keep it
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
