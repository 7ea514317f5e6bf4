"""An ordinary training script that knows nothing of devwatch. With --leak, it leaks as real ones do."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CHUNK = 64 * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--step-seconds", type=float, default=0.02, help="stands in for a larger model")
    parser.add_argument(
        "--leak", type=float, nargs="?", const=8, default=0, metavar="MIB", help="kept per step"
    )
    options = parser.parse_args()

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    inputs = torch.randn(4096, 64)
    labels = (inputs @ torch.randn(64, 10)).argmax(dim=1)
    loader = DataLoader(
        TensorDataset(inputs, labels), batch_size=32, shuffle=True, num_workers=options.workers
    )
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    history, step = [], 0
    while step < options.steps:
        for batch, targets in loader:
            loss = nn.functional.cross_entropy(model(batch.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history += [torch.ones(CHUNK // 4) for _ in range(int(options.leak * 2**20 / CHUNK))]
            time.sleep(options.step_seconds)
            step += 1
            if step % 50 == 0:
                print(f"step {step}: loss {loss.item():.3f}", flush=True)
            if step == options.steps:
                break
    print("finished")


if __name__ == "__main__":
    main()
