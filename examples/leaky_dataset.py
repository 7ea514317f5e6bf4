"""An ordinary training script that knows nothing of devwatch. With --leak, its DataLoader workers grow.

devwatch exec --limit 600MiB -- python examples/leaky_dataset.py --leak 6
"""

import argparse
import hashlib
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH_SIZE = 16


class Photos(Dataset):
    def __init__(self, count, leaked_bytes):
        self.pixels, self.leaked_bytes, self.decoded = torch.randn(count, 32), leaked_bytes, []

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        self.decoded.append(b"x" * self.leaked_bytes)  # a cache that nothing ever empties
        return self.pixels[index] + 0.1 * torch.randn(32), self.pixels[index, :4].argmax()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=250, help="in each of two epochs")
    parser.add_argument("--leak", type=int, default=0, metavar="MIB", help="memory to lose with every batch")
    options = parser.parse_args()

    torch.manual_seed(0)
    data = Photos(options.steps * BATCH_SIZE, (options.leak << 20) // BATCH_SIZE)
    loader = DataLoader(data, BATCH_SIZE, shuffle=True, num_workers=2, persistent_workers=True)
    model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 4))
    optimizer = torch.optim.AdamW(model.parameters())

    for epoch in range(2):
        for features, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(features), labels)
            loss.backward()
            optimizer.step()
            if options.leak:
                time.sleep(0.05)  # as if the model were bigger
        print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)

    weights = repr([tensor.tolist() for tensor in model.state_dict().values()])
    print(f"weights {hashlib.sha256(weights.encode()).hexdigest()}")


if __name__ == "__main__":
    main()
