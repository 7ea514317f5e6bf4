"""A training script that one long batch kills with `CUDA out of memory`. It knows nothing of devwatch.

devwatch exec --spill 512MiB -- python examples/long_batch.py
"""

import argparse
import hashlib

import torch
from torch import nn

STEPS, LONG_STEP = 12, 7
ROOM = 200 << 20  # what is left of the GPU for activations


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--roomy", action="store_true", help="leave the whole GPU to the batches")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 8)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    ballast = []

    for step in range(1, STEPS + 1):
        tokens = 6000 if step == LONG_STEP else 300
        print(f"step {step}: {tokens} tokens", flush=True)
        batch = torch.randn(tokens, 8).cuda()
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        if step == 1 and not options.roomy:  # as if the model were bigger, on a GPU of any size
            spare = max(0, torch.cuda.mem_get_info()[0] - ROOM)
            ballast.append(torch.empty(spare, dtype=torch.uint8, device="cuda"))

    weights = repr([tensor.tolist() for tensor in model.state_dict().values()])
    print(f"weights {hashlib.sha256(weights.encode()).hexdigest()}")


if __name__ == "__main__":
    main()
